package main

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"unicode"
	"unicode/utf8"

	"github.com/goroce/roce/internal/seal"
)

const makeKey = "make a key with: head -c 32 /dev/urandom >FILE"

// A keyFile is a flag that reads a shared key from the file that it names.
type keyFile []byte

func (*keyFile) String() string { return "" } // the key must never be printed
func (*keyFile) Type() string   { return "file" }

func (k *keyFile) Set(name string) error {
	const longest = 1 << 10
	f, err := os.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, longest))
	if err == nil {
		*k, err = parseKey(content)
	}
	return err
}

// parseKey accepts a key as raw bytes, or as hex or base64 text in whatever form an editor or a shell saves
// it.
func parseKey(content []byte) ([]byte, error) {
	if len(content) >= seal.KeyLen && len(bytes.Trim(content[seal.KeyLen:], "\r\n")) == 0 {
		if isText(content[:seal.KeyLen]) {
			return nil, errors.New("it holds text such as a passphrase, which can be guessed; " + makeKey)
		}
		return content[:seal.KeyLen], nil
	}
	// Keep only printable ASCII. That drops white space and byte order marks, and also turns UTF-16 into
	// ASCII.
	text := string(bytes.Map(func(r rune) rune {
		if r <= ' ' || r > '~' {
			return -1
		}
		return r
	}, content))
	for _, decode := range []func(string) ([]byte, error){hex.DecodeString, base64.StdEncoding.DecodeString} {
		if key, err := decode(text); err == nil && len(key) == seal.KeyLen {
			return key, nil
		}
	}
	return nil, errors.New("it must hold 32 bytes, as they are or in hex or base64; " + makeKey)
}

// isText reports whether a key was typed. It is true of fewer than one random key in a billion.
func isText(key []byte) bool {
	line := bytes.TrimRight(bytes.ReplaceAll(key, []byte{0}, nil), "\r\n") // without its zeros, UTF-16 is ASCII
	if utf8.Valid(line) {
		return !bytes.ContainsFunc(line, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) })
	}
	// The byte order mark of UTF-16 and the accents of an 8-bit code page are a few other bytes.
	const mostOthers = 3
	others := 0
	for _, b := range line {
		if b < ' ' {
			return false
		}
		if b > '~' {
			others++
		}
	}
	return others <= mostOthers
}
