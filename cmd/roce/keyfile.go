package main

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/internal/seal"
)

const makeKey = "make a key with: roce keygen FILE"

func newKeygenCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen FILE",
		Short: "Make a key for --key-file, in a new file that only its owner can read",
		Args:  cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			f, err := os.OpenFile(args[0], os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
			if err != nil {
				return err
			}
			key := make([]byte, seal.KeyLen)
			_, _ = rand.Read(key) // never fails
			_, err = fmt.Fprintf(f, "%x\n", key)
			if err = errors.Join(err, f.Close()); err != nil {
				return errors.Join(err, os.Remove(args[0]))
			}
			return nil
		},
	}
}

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

// isText reports whether a key was typed. It is true of fewer than one random key in a hundred million.
func isText(key []byte) bool {
	line := bytes.TrimRight(key, "\r\n")
	if utf8.Valid(line) && !bytes.ContainsFunc(line, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }) {
		return true
	}
	return isCodePage(line) || isUTF16(key)
}

// isCodePage reports whether a line is ASCII with a few accents, or words in the letters that most 8-bit
// code pages have from 0xc0 on.
func isCodePage(line []byte) bool {
	const mostAccents = 3
	accents, onlyWords := 0, true
	for _, b := range line {
		if b < ' ' {
			return false
		}
		if b > '~' {
			accents++
		}
		isWord := b <= '~' && (unicode.IsLetter(rune(b)) || unicode.IsDigit(rune(b)) || strings.ContainsRune(" .,:!?-", rune(b)))
		onlyWords = onlyWords && (isWord || b >= 0xc0)
	}
	return accents <= mostAccents || onlyWords
}

// isUTF16 reports whether every other byte takes only a few values, as the high bytes of an alphabet do.
func isUTF16(key []byte) bool {
	const mostValues = 4
	values := [2]map[byte]bool{{}, {}}
	for i, b := range key {
		values[i%2][b] = true
	}
	return (len(values[0]) <= mostValues) != (len(values[1]) <= mostValues)
}
