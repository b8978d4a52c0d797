// Package enum prints enumerations and bit sets by name.
package enum

import (
	"fmt"
	"strings"
)

// Flags joins the names of the bits in set with "|". Bit i is names[i].
func Flags[T ~uint8 | ~uint32](set T, names []string) string {
	var parts []string
	for i, name := range names {
		if bit := T(1) << i; name != "" && set&bit != 0 {
			parts, set = append(parts, name), set&^bit
		}
	}
	if set != 0 || len(parts) == 0 {
		parts = append(parts, fmt.Sprintf("%#x", uint32(set)))
	}
	return strings.Join(parts, "|")
}

// Name returns the name of v, or its kind and number if it has none.
func Name[T ~uint8](v T, names map[T]string, kind string) string {
	if name, ok := names[v]; ok {
		return name
	}
	return fmt.Sprintf("%s(%d)", kind, uint8(v))
}
