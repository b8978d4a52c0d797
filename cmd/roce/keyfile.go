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

// parseKey accepts a key as raw bytes, or as hex or base64 text in whatever form an editor or a shell saves
// it.
func parseKey(content []byte) ([]byte, error) {
	if len(content) >= seal.KeyLen && len(bytes.Trim(content[seal.KeyLen:], "\r\n")) == 0 {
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
	return nil, errors.New("it must hold 32 bytes, as they are or in hex or base64; make one with: head -c 32 /dev/urandom >FILE")
}
