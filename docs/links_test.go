package docs_test

import (
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock   = regexp.MustCompile("(?s)```.*?```")
	link        = regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)
	punctuation = regexp.MustCompile(`[^\w -]`)
	pageName    = regexp.MustCompile(`docs/[\w/-]+\.md`)
)

func TestLinksLeadSomewhere(t *testing.T) {
	pages := readAll(t, ".md")
	for page, text := range pages {
		for _, m := range link.FindAllStringSubmatch(prose(text), -1) {
			target := page
			if m[1] != "" {
				target = path.Join(path.Dir(page), m[1])
			}
			if _, err := fs.Stat(repository, target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if m[2] != "" && !slices.Contains(anchors(pages[target]), m[2]) {
				t.Errorf("%s: %s has no heading for #%s", page, target, m[2])
			}
		}
	}
}

func TestCommentsNamePagesThatExist(t *testing.T) {
	for name, source := range readAll(t, ".go") {
		for _, page := range pageName.FindAll(source, -1) {
			if _, err := fs.Stat(repository, string(page)); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}

func prose(page []byte) string { return string(codeBlock.ReplaceAll(page, nil)) }

// anchors returns the names that GitHub gives to a page's headings.
func anchors(page []byte) (names []string) {
	for _, m := range heading.FindAllStringSubmatch(prose(page), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-"))
	}
	return names
}
