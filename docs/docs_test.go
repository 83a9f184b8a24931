package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// read returns the text of all files in the repository with an extension, by path.
func read(t *testing.T, extension string) map[string]string {
	t.Helper()
	files := map[string]string{}
	if err := filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err == nil && filepath.Ext(path) == extension {
			var text []byte
			text, err = os.ReadFile(path)
			files[path] = string(text)
		}
		return err
	}); err != nil || len(files) == 0 {
		t.Fatalf("found %d %s files: %v", len(files), extension, err)
	}
	return files
}

func squeeze(code string) string { return strings.Join(strings.Fields(code), " ") }

func TestAllGoInTheManualIsCompiled(t *testing.T) {
	var sources []string
	for _, source := range read(t, ".go") {
		sources = append(sources, squeeze(source))
	}
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```")
	for path, page := range read(t, ".md") {
		for _, block := range blocks.FindAllStringSubmatch(page, -1) {
			code := squeeze(block[1])
			if !slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, code) }) {
				t.Errorf("%s: this is in no Go file; put it in snippets_test.go:\n%s", path, block[1])
			}
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	links, pages := regexp.MustCompile(`\]\(([^):# ]*)(?:#([^) ]+))?\)`), read(t, ".md")
	for path, page := range pages {
		for _, link := range links.FindAllStringSubmatch(page, -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if link[2] != "" && !slices.Contains(anchors(pages[target]), link[2]) {
				t.Errorf("%s: %s has no heading %s", path, target, link[2])
			}
		}
	}
}

// anchors returns the name by which a link finds each heading of a page.
func anchors(page string) (names []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		names = append(names, strings.ReplaceAll(words, " ", "-"))
	}
	return names
}
