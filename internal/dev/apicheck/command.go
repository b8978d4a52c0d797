package main

import (
	"fmt"
	"go/types"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
)

const commandPath = modulePrefix + "cmd/roce"

// describeCommand returns the subcommands, flags and JSON fields of the command.
func describeCommand(m *module) ([]string, error) {
	dir, err := os.MkdirTemp("", "apicheck")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	program := filepath.Join(dir, "roce.exe") // Windows needs the suffix, and no other system minds it
	if _, err := output("go", "build", "-o", program, commandPath); err != nil {
		return nil, err
	}
	lines, err := describeFlags("roce", func(command string) ([]byte, error) {
		return output(append(append([]string{program}, strings.Fields(command)[1:]...), "--help")...)
	})
	if err != nil {
		return nil, err
	}
	pkg, err := m.fromSource(commandPath)
	if err != nil {
		return nil, err
	}
	for _, root := range jsonRoots(pkg) {
		// A subcommand's files are named after it, as perf.go and perf_print.go are.
		file := strings.TrimSuffix(filepath.Base(m.files.Position(root.Pos()).Filename), ".go")
		subcommand, _, _ := strings.Cut(file, "_")
		lines = append(lines, describeJSON("roce "+subcommand+" JSON ", root.Type())...)
	}
	return lines, nil
}

// The parts of cobra's help text.
var (
	commandList = regexp.MustCompile(`\nAvailable Commands:((?:\n  .*)+)`)
	flagList    = regexp.MustCompile(`\n(?:Global )?Flags:((?:\n  .*)+)`)
	commandLine = regexp.MustCompile(`\n  (\S+)`)
	flagLine    = regexp.MustCompile(`\n  (?:(-\w), |    )(--[\w-]+)( \S)?`)
)

// describeFlags lists the flags of command and of all its subcommands, which it reads from their help texts.
func describeFlags(command string, help func(command string) ([]byte, error)) ([]string, error) {
	text, err := help(command)
	if err != nil {
		return nil, err
	}
	lines := []string{command}
	for _, list := range flagList.FindAllString(string(text), -1) {
		for _, flag := range flagLine.FindAllStringSubmatch(list, -1) {
			short, long, value := flag[1], flag[2], ""
			if flag[3] != "" {
				value = " VALUE"
			}
			if long == "--help" {
				continue
			}
			lines = append(lines, command+" "+long+value)
			if short != "" {
				lines = append(lines, command+" "+short+" is "+long)
			}
		}
	}
	for _, name := range commandLine.FindAllStringSubmatch(commandList.FindString(string(text)), -1) {
		below, err := describeFlags(command+" "+name[1], help)
		if err != nil {
			return nil, err
		}
		lines = append(lines, below...)
	}
	return lines, nil
}

// jsonRoots returns the structs with JSON tags that are not nested in another such struct.
func jsonRoots(pkg *types.Package) (roots []types.Object) {
	var tagged []types.Object
	nested := make(map[types.Type]bool)
	for _, name := range pkg.Scope().Names() {
		object, isType := pkg.Scope().Lookup(name).(*types.TypeName)
		if !isType {
			continue
		}
		s, ok := object.Type().Underlying().(*types.Struct)
		if !ok || !strings.Contains(s.String(), `json:\"`) {
			continue
		}
		tagged = append(tagged, object)
		for field := range s.Fields() {
			t := pointee(field.Type())
			if slice, ok := t.(*types.Slice); ok {
				t = pointee(slice.Elem())
			}
			nested[t] = true
		}
	}
	for _, object := range tagged {
		if !nested[object.Type()] {
			roots = append(roots, object)
		}
	}
	return roots
}

// describeJSON returns the path, as jq writes it, and the kind of every value in t.
func describeJSON(path string, t types.Type) (lines []string) {
	t = pointee(t)
	if method, _, _ := types.LookupFieldOrMethod(t, true, nil, "MarshalText"); method != nil {
		return []string{path + " string"}
	}
	switch u := t.Underlying().(type) {
	case *types.Slice:
		return describeJSON(path+"[]", u.Elem())
	case *types.Map: // whose keys are text, whatever their type
		return []string{fmt.Sprintf("%s map[string]%s", path, u.Elem())}
	case *types.Struct:
		for i := range u.NumFields() {
			field := u.Field(i)
			name, options, _ := strings.Cut(reflect.StructTag(u.Tag(i)).Get("json"), ",")
			switch {
			case name == "" && field.Embedded():
				lines = append(lines, describeJSON(path, field.Type())...)
				continue
			case name == "-" || !field.Exported():
				continue
			case name == "":
				name = field.Name()
			}
			for _, line := range describeJSON(path+"."+name, field.Type()) {
				lines = append(lines, strings.TrimSpace(line+" "+options))
			}
		}
		return lines
	case *types.Basic:
		if u.Info()&types.IsNumeric != 0 {
			return []string{path + " number"}
		}
	}
	return []string{fmt.Sprintf("%s %s", path, t.Underlying())}
}
