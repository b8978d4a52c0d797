package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/tls"
	"encoding/binary"
	"hash"
	"sync"
)

// This file is the packet protection of RFC 9001, section 5. All packet numbers take four bytes.

const (
	numberLen = 4
	tagLen    = 16
	nonceLen  = 12
)

// keys protect the packets of one direction. They never change.
type keys struct {
	aead   cipher.AEAD
	iv     [nonceLen]byte
	header cipher.Block // the same in every generation

	hash       func() hash.Hash
	keyLen     int
	secret     []byte
	generation uint64 // how many updates have led to them
}

// newKeys derives keys from a secret of TLS. The standard library offers no ChaCha20, so a suite
// that names it gets AES-128.
func newKeys(suite uint16, secret []byte) *keys {
	k := keys{hash: sha256.New, keyLen: 16, secret: secret}
	if suite == tls.TLS_AES_256_GCM_SHA384 {
		k.hash, k.keyLen = sha512.New384, 32
	}
	k.header = certainly(aes.NewCipher(k.expand("quic hp", k.keyLen)))
	return k.withCipher()
}

// next returns the keys of the next generation.
func (k keys) next() *keys {
	k.secret = k.expand("quic ku", len(k.secret))
	k.generation++
	return k.withCipher()
}

func (k keys) withCipher() *keys {
	k.aead = certainly(newGCM(k.expand("quic key", k.keyLen)))
	k.iv = [nonceLen]byte(k.expand("quic iv", nonceLen))
	return &k
}

func newGCM(key []byte) (cipher.AEAD, error) { return cipher.NewGCM(certainly(aes.NewCipher(key))) }

// expand is HKDF-Expand-Label of TLS 1.3, without a context.
func (k *keys) expand(label string, n int) []byte {
	label = "tls13 " + label
	info := append([]byte{0, byte(n), byte(len(label))}, label...)
	return certainly(hkdf.Expand(k.hash, k.secret, string(append(info, 0)), n))
}

// certainly returns v, and panics on an error. It is for calls that fail only for lengths that this package
// never uses.
func certainly[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

const initialSalt = "roce sealed paths, version 1"

// initialKeys returns the keys for the start of a handshake. Anybody can derive them, so they detect only
// accidental damage.
func initialKeys(client ID) (fromClient, fromServer *keys) {
	both := keys{hash: sha256.New, secret: certainly(hkdf.Extract(sha256.New, client.append(nil), []byte(initialSalt)))}
	return newKeys(tls.TLS_AES_128_GCM_SHA256, both.expand("client in", sha256.Size)),
		newKeys(tls.TLS_AES_128_GCM_SHA256, both.expand("server in", sha256.Size))
}

// A scratch holds the buffers that would otherwise be allocated for each packet.
type scratch struct {
	nonce [nonceLen]byte
	mask  [aes.BlockSize]byte
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func (k *keys) nonce(s *scratch, number uint64) []byte {
	s.nonce = k.iv
	binary.BigEndian.PutUint64(s.nonce[4:], binary.BigEndian.Uint64(k.iv[4:])^number)
	return s.nonce[:]
}

// protect appends a packet to dst. The header lacks only the packet number.
func (k *keys) protect(s *scratch, dst, header []byte, number uint64, payload []byte) []byte {
	start := len(dst)
	dst = binary.BigEndian.AppendUint32(append(dst, header...), uint32(number))
	dst = k.aead.Seal(dst, k.nonce(s, number), payload, dst[start:])
	k.toggleMask(s, dst[start:], len(header))
	return dst
}

// toggleMask applies or removes header protection, and returns the packet number as it then stands.
// The packet must be long enough for a number at numberAt, and a tag.
func (k *keys) toggleMask(s *scratch, packet []byte, numberAt int) uint32 {
	k.header.Encrypt(s.mask[:], packet[numberAt+numberLen:])
	if packet[0]&longForm != 0 {
		packet[0] ^= s.mask[0] & 0x0f
	} else {
		packet[0] ^= s.mask[0] & 0x1f
	}
	number := binary.BigEndian.Uint32(packet[numberAt:]) ^ binary.BigEndian.Uint32(s.mask[1:])
	binary.BigEndian.PutUint32(packet[numberAt:], number)
	return number
}

// open decrypts a packet whose header protection has been removed, and appends its payload to dst. It returns
// nil and an error if the packet is not authentic.
func (k *keys) open(s *scratch, dst, packet []byte, numberAt int, number uint64) ([]byte, error) {
	end := numberAt + numberLen
	return k.aead.Open(dst, k.nonce(s, number), packet[end:], packet[:end])
}

// widen returns the packet number that has these low bits and lies nearest to the expected one.
func widen(low uint32, expected uint64) uint64 {
	if number := int64(expected) + int64(int32(low-uint32(expected))); number >= 0 {
		return uint64(number)
	}
	return uint64(low)
}
