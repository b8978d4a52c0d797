package main

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAKeyAsPeopleSaveIt(t *testing.T) {
	key := []byte("\n\xff\xfe twenty-five further bytes \r\n")
	text := hex.EncodeToString(key)
	for _, content := range []string{
		string(key), string(key) + "\r\n", text, "\ufeff" + strings.ToUpper(text) + " \r\n", text[:60] + "\n" + text[60:] + "\n",
		"\xff\xfe" + strings.Join(strings.Split(text+"\r\n", ""), "\x00") + "\x00", base64.StdEncoding.EncodeToString(key) + "\n",
	} {
		if got, err := parseKey([]byte(content)); !bytes.Equal(got, key) {
			t.Errorf("%q gives %q, %v", content, got, err)
		}
	}
	for _, content := range []string{"", "hunter2\n", string(key) + "x", text[2:], text + "00"} {
		if _, err := parseKey([]byte(content)); err == nil {
			t.Errorf("%q is taken", content)
		}
	}
}

func TestAPassphraseIsNoKey(t *testing.T) {
	const phrase = "correct horse battery staple, ok"
	for _, content := range []string{
		phrase, phrase + "\n", phrase[:31] + "\n", phrase[:30] + "\r\n", "\ufeff" + phrase[:29], strings.Repeat("0f", 16),
		"правильная лошад\n", "pâté" + phrase[:26], "p\xe2t\xe9" + phrase[:28], "\n" + phrase[:15] + "\n" + phrase[:15],
		"\xff\xfe" + strings.Join(strings.Split(phrase[:13]+"\r\n", ""), "\x00") + "\x00",
		"d\xe9j\xe0 vu: \xe9t\xe9 comme hiver, ok ok!", strings.Repeat("\xef\xe0\xf0\xee\xeb\xfc! ", 4),
		"\xff\xfe" + strings.Repeat("\x3f\x04\x30\x04\x40\x04\x3e\x04\x3b\x04", 3),
	} {
		if _, err := parseKey([]byte(content)); err == nil || !strings.Contains(err.Error(), "passphrase") || !strings.Contains(err.Error(), "roce keygen") {
			t.Errorf("%q gives %v", content, err)
		}
	}
}

func TestRandomKeysAreTaken(t *testing.T) {
	random, key := rand.NewChaCha8([32]byte{}), make([]byte, 32)
	for range 200_000 {
		_, _ = random.Read(key)
		if got, err := parseKey(key); !bytes.Equal(got, key) {
			t.Fatalf("%q gives %q, %v", key, got, err)
		}
	}
}

func TestToolsWithAKey(t *testing.T) {
	flag := func(digit string) string {
		name := filepath.Join(t.TempDir(), "key")
		if err := os.WriteFile(name, []byte(strings.Repeat(digit, 64)), 0o600); err != nil {
			t.Fatal(err)
		}
		return " --key-file=" + name
	}
	ours, other := flag("1"), flag("2")
	for _, typ := range []string{"rc", "uc", "ud"} {
		options := "-n 5 -c -t " + typ + ours
		s := pingpongServer(t, options)
		pingpongClient(t, s.lastWord(), options).succeeds(t, "5 iters")
		s.wait().succeeds(t, "5 iters")
	}
	s, client := rpingServer(t, "-a 127.0.0.1+0"+ours)
	roce(t, strings.Fields(client+other)...).fails(t, "does not have the same key")
	roce(t, strings.Fields(client)...).fails(t, "the peer encrypts")
	roce(t, strings.Fields(client+"-C 1"+ours)...).succeeds(t, "1 ping")
	s.wait().succeeds(t)
	roce(t, "demo", "--key-file", "main.go").fails(t, "must hold 32 bytes")
}
