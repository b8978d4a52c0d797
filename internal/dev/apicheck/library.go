package main

import (
	"fmt"
	"go/types"
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	// private matches the folders that are no part of the public API.
	private = regexp.MustCompile(`^(conformance|cmd)(/|$)|(^|/)internal(/|$)`)

	// engineOnly lists names that are exported only so that one of our packages can build another's objects.
	// They need internal types, so users cannot call them.
	engineOnly = []string{"mr.DMA", "mr.NewDMA", "mr.NewPD", "qp.New", "qp.NewCQ", "qp.NewSRQ", "qp.NewRingQP", "qp.RingQP", "qp.Rings", "transport.OpenOn"}

	// growing matches the structs that may later gain a slice or function field. The record does not promise
	// that they stay comparable with ==.
	growing = regexp.MustCompile(`(Config|Attr|Info|Stats)$`)
)

// describeLibrary returns the promises of every public package.
func describeLibrary(m *module) ([]string, error) {
	var all []string
	for importPath, l := range m.listings {
		folder, ours := strings.CutPrefix(importPath, modulePrefix)
		if !ours || private.MatchString(folder) || l.Name == "main" || len(l.GoFiles) == 0 {
			continue
		}
		pkg, err := m.Import(importPath)
		if err != nil {
			return nil, err
		}
		lines, err := describePackage(pkg)
		if err != nil {
			return nil, err
		}
		all = append(all, lines...)
	}
	return all, nil
}

// A description is the promises of one package.
type description struct {
	pkg   *types.Package
	lines []string
}

func describePackage(pkg *types.Package) ([]string, error) {
	d := &description{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		if object := pkg.Scope().Lookup(name); object.Exported() && !slices.Contains(engineOnly, pkg.Name()+"."+name) {
			d.object(object)
		}
	}
	for _, line := range d.lines {
		if strings.Contains(line, "internal/") {
			return nil, fmt.Errorf("an internal type is part of the API: %s", line)
		}
	}
	return d.lines, nil
}

// add records a promise. Each line starts with its subject, so that sorting keeps a type's lines together.
func (d *description) add(subject, format string, args ...any) {
	folder := strings.TrimPrefix(d.pkg.Path(), modulePrefix)
	d.lines = append(d.lines, folder+"."+subject+" "+fmt.Sprintf(format, args...))
}

func (d *description) object(object types.Object) {
	switch o := object.(type) {
	case *types.Const:
		d.add(o.Name(), "const %s = %s", d.spell(o.Type()), o.Val().ExactString())
	case *types.Var:
		d.add(o.Name(), "var %s", d.spell(o.Type()))
	case *types.Func:
		d.add(o.Name(), "func%s", d.signature(o.Signature()))
	case *types.TypeName:
		if named, ok := o.Type().(*types.Named); ok {
			d.namedType(o.Name(), named)
		} else {
			d.add(o.Name(), "type = %s", d.spell(types.Unalias(o.Type())))
		}
	}
}

func (d *description) namedType(name string, t *types.Named) {
	kind := "type" + d.typeParams(t.TypeParams())
	switch u := t.Underlying().(type) {
	case *types.Struct:
		d.add(name, "%s struct", kind)
		if types.Comparable(t) && !isHandle(t) && !growing.MatchString(name) {
			d.add(name, "comparable")
		}
		d.fields(name, u)
	case *types.Interface:
		d.add(name, "%s interface%s", kind, d.demands(u))
	default:
		d.add(name, "%s %s", kind, d.spell(u))
	}
	d.methods(name, t)
}

// isHandle reports whether t is used, and so compared, only through pointers.
func isHandle(t *types.Named) bool {
	for method := range t.Methods() {
		if receiver := method.Signature().Recv().Type(); pointee(receiver) == receiver {
			return false
		}
	}
	return t.NumMethods() > 0
}

// demands lists an interface's methods on one line. Adding a method breaks the types that implement the
// interface, so it must change a line and not only add one. An interface with an unexported method is marked
// as sealed instead, since users cannot implement it.
func (d *description) demands(t *types.Interface) string {
	if !t.IsMethodSet() {
		return strings.TrimPrefix(d.spell(t), "interface")
	}
	var names []string
	for method := range t.Methods() {
		if !method.Exported() {
			return ", sealed"
		}
		names = append(names, method.Name())
	}
	return "{" + strings.Join(names, ", ") + "}"
}

func (d *description) fields(owner string, t *types.Struct) {
	for i := range t.NumFields() {
		field := t.Field(i)
		if !field.Exported() {
			if inner, ok := pointee(field.Type()).Underlying().(*types.Struct); ok && field.Embedded() && inner != t {
				d.fields(owner, inner)
			}
			continue
		}
		kind, tag := "field", ""
		if field.Embedded() {
			kind = "embedded"
		}
		if t.Tag(i) != "" {
			tag = " `" + t.Tag(i) + "`"
		}
		d.add(owner+"."+field.Name(), "%s %s%s", kind, d.spell(field.Type()), tag)
	}
}

// methods records the exported methods of t, including those promoted from embedded fields.
func (d *description) methods(owner string, t types.Type) {
	onValue := types.NewMethodSet(t)
	all := onValue
	if !types.IsInterface(t) {
		all = types.NewMethodSet(types.NewPointer(t))
	}
	for selection := range all.Methods() {
		method, kind := selection.Obj().(*types.Func), "method"
		if onValue.Lookup(method.Pkg(), method.Name()) == nil {
			kind = "*method"
		}
		if method.Exported() {
			d.add(owner+"."+method.Name(), "%s%s", kind, d.signature(method.Signature()))
		}
	}
}

func pointee(t types.Type) types.Type {
	if pointer, ok := t.(*types.Pointer); ok {
		return pointer.Elem()
	}
	return t
}

// signature leaves out the names of parameters, which are free to change.
func (d *description) signature(s *types.Signature) string {
	params, results := d.tuple(s.Params()), d.tuple(s.Results())
	if s.Variadic() {
		params[len(params)-1] = "..." + strings.TrimPrefix(params[len(params)-1], "[]")
	}
	text := d.typeParams(s.TypeParams()) + "(" + strings.Join(params, ", ") + ")"
	switch len(results) {
	case 0:
		return text
	case 1:
		return text + " " + results[0]
	}
	return text + " (" + strings.Join(results, ", ") + ")"
}

func (d *description) tuple(t *types.Tuple) (spelt []string) {
	for v := range t.Variables() {
		spelt = append(spelt, d.spell(v.Type()))
	}
	return spelt
}

func (d *description) typeParams(list *types.TypeParamList) string {
	if list.Len() == 0 {
		return ""
	}
	var spelt []string
	for param := range list.TypeParams() {
		spelt = append(spelt, param.Obj().Name()+" "+d.spell(param.Constraint()))
	}
	return "[" + strings.Join(spelt, ", ") + "]"
}

func (d *description) spell(t types.Type) string {
	if s, ok := t.(*types.Signature); ok {
		return "func" + d.signature(s)
	}
	return types.TypeString(t, d.qualify)
}

// qualify returns the prefix for a type of pkg. Another module's package gets its whole import path, because
// switching to a fork of that package would break users.
func (d *description) qualify(pkg *types.Package) string {
	folder, ours := strings.CutPrefix(pkg.Path(), modulePrefix)
	switch {
	case pkg == d.pkg:
		return ""
	case ours && !private.MatchString(folder):
		return path.Base(folder)
	}
	return pkg.Path()
}
