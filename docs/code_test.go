// Package docs_test holds the manual to what it says.
package docs_test

import (
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	repository = os.DirFS("..")
	goBlock    = regexp.MustCompile("(?s)```go\r?\n(.*?)```")
)

// Every Go block of every page is a passage of a Go file, which the compiler
// keeps true. Comments and layout may differ.
func TestPagesQuoteCompiledCode(t *testing.T) {
	var sources []string
	for _, source := range readAll(t, ".go") {
		sources = append(sources, tokens(source))
	}
	blocks := 0
	for page, text := range readAll(t, ".md") {
		for _, block := range goBlock.FindAllSubmatch(text, -1) {
			blocks++
			quoted := tokens(block[1])
			if !slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, quoted) }) {
				t.Errorf("%s: no Go file has this code:\n%s", page, block[1])
			}
		}
	}
	if blocks == 0 {
		t.Error("found no code in the manual")
	}
}

// readAll returns the files with an extension, by name. It leaves out the
// directories that the go command does.
func readAll(t *testing.T, ext string) map[string][]byte {
	t.Helper()
	files := make(map[string][]byte)
	err := fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		switch base := path.Base(name); {
		case err != nil || name == ".":
		case entry.IsDir() && (base == "testdata" || base[0] == '.' || base[0] == '_'):
			return fs.SkipDir
		case !entry.IsDir() && path.Ext(name) == ext:
			files[name], err = fs.ReadFile(repository, name)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

// tokens returns code without comments or semicolons, and with a NUL on each
// side of every token.
func tokens(code []byte) string {
	var s scanner.Scanner
	s.Init(token.NewFileSet().AddFile("", -1, len(code)), code, nil, 0)
	out := []byte{0}
	for {
		switch _, tok, literal := s.Scan(); tok {
		case token.EOF:
			return string(out)
		case token.SEMICOLON:
		default:
			out = append(out, tok.String()+literal+"\x00"...)
		}
	}
}
