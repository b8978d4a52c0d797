package main

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"io"
	"os"

	"github.com/goroce/roce/internal/seal"
)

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

// parseKey takes the bytes of a key, or those in hex or base64 as any editor or shell saves text.
func parseKey(content []byte) ([]byte, error) {
	if len(content) >= seal.KeyLen && len(bytes.Trim(content[seal.KeyLen:], "\r\n")) == 0 {
		return content[:seal.KeyLen], nil
	}
	// This drops white space and byte order marks, and so makes ASCII of UTF-16 too.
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
	return nil, errors.New("it must hold 32 bytes, as they are or in hex or base64; make one with: head -c 32 /dev/urandom >FILE")
}
