package state_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"strings"
	"testing"
)

// The linter keeps clocks, locks and I/O out of the machines by their names. What
// is checked here is syntax, and has no name.
func TestTheMachinesHaveNoGoroutineChannelOrGlobal(t *testing.T) {
	var paths []string
	for _, machine := range []string{"../state", "../follow", "../rules"} {
		source, err := filepath.Glob(machine + "/*.go")
		if err != nil || len(source) == 0 {
			t.Fatalf("found no source in %s: %v", machine, err)
		}
		paths = append(paths, source...)
	}
	positions := token.NewFileSet()
	for _, path := range paths {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(positions, path, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		for _, declaration := range file.Decls {
			if d, ok := declaration.(*ast.GenDecl); ok && d.Tok == token.VAR {
				t.Errorf("%s: a package variable", positions.Position(d.Pos()))
			}
		}
		for node := range ast.Preorder(file) {
			switch node.(type) {
			case *ast.GoStmt, *ast.SelectStmt, *ast.ChanType:
				t.Errorf("%s: a goroutine or a channel", positions.Position(node.Pos()))
			}
		}
	}
}
