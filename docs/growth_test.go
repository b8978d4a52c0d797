package docs_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path"
	"slices"
	"strings"
	"testing"
)

var (
	publicPackages = []string{
		"packet", "gid", "mr", "qp",
		"transport", "transport/stream", "transport/rocetest", "transport/capture",
	}

	// Structs without a guard, besides those of package mad, which the wire fixes.
	unguarded = []string{
		// Fixed for good.
		"mr.Remote", "packet.Extensions", "packet.Ident", "transport.Addr",

		// Too long for an unkeyed literal; most are converted from an internal twin.
		"qp.Completion", "qp.Counters", "rocetest.Link", "rocetest.Stats", "transport.Limits",
	}
)

// A struct with an unexported field can gain fields without breaking anyone's
// literals, as getting-started.md promises.
func TestStructsCanGrow(t *testing.T) {
	var open []string
	for name, source := range readAll(t, ".go") {
		if !slices.Contains(publicPackages, path.Dir(name)) || strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, source, 0)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.TypeSpec); ok && spec.Name.IsExported() && allowsUnkeyedLiteral(spec.Type) {
				open = append(open, file.Name.Name+"."+spec.Name.Name)
			}
		}
	}
	slices.Sort(open)
	if want := slices.Sorted(slices.Values(unguarded)); !slices.Equal(open, want) {
		t.Errorf("structs without a blank or unexported field:\n got %v\nwant %v", open, want)
	}
}

func allowsUnkeyedLiteral(typ ast.Expr) bool {
	s, ok := typ.(*ast.StructType)
	return ok && !slices.ContainsFunc(s.Fields.List, func(f *ast.Field) bool {
		if embedded, ok := f.Type.(*ast.Ident); ok && f.Names == nil {
			return !embedded.IsExported()
		}
		return slices.ContainsFunc(f.Names, func(name *ast.Ident) bool { return !name.IsExported() })
	})
}
