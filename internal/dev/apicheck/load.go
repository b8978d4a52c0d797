package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const modulePrefix = "github.com/goroce/roce/"

// A listing is what "go list" says of a package.
type listing struct {
	ImportPath, Name, Dir, Export string
	GoFiles                       []string
}

// A module is this module's packages and all that they import, compiled.
type module struct {
	listings map[string]listing // by import path
	files    *token.FileSet
	types.Importer
}

func loadModule() (*module, error) {
	out, err := output("go", "list", "-deps", "-export", "-json=ImportPath,Name,Dir,Export,GoFiles", modulePrefix+"...")
	if err != nil {
		return nil, err
	}
	m := &module{listings: make(map[string]listing), files: token.NewFileSet()}
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var l listing
		if err := decoder.Decode(&l); err != nil {
			return nil, err
		}
		m.listings[l.ImportPath] = l
	}
	m.Importer = importer.ForCompiler(m.files, "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(m.listings[path].Export)
	})
	return m, nil
}

// fromSource is like Import, but keeps the package's unexported names.
func (m *module) fromSource(path string) (*types.Package, error) {
	var files []*ast.File
	for _, name := range m.listings[path].GoFiles {
		file, err := parser.ParseFile(m.files, filepath.Join(m.listings[path].Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	return (&types.Config{Importer: m}).Check(path, m.files, files, nil)
}

func output(argv ...string) ([]byte, error) {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", strings.Join(argv, " "), err)
	}
	return out, nil
}
