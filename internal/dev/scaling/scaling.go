// Package scaling tests that an operation costs no more when there are many things than when there
// are few, so that doing it to all of them is linear.
package scaling

import (
	"slices"
	"testing"
	"time"
)

// Check has prepare make n things and return an operation on thing i. It does that for a hundredth
// of most things and then for most. A search through all of them makes the second a hundred times
// as slow, and the test fails at ten. It compares medians, which the machine's speed and load leave
// alone. It must be called outside a synctest bubble.
func Check(t *testing.T, most int, prepare func(n int) (operation func(i int))) {
	t.Helper()
	const factor, allowed = 100, 10
	median := func(n int) time.Duration {
		operation, times := prepare(n), make([]time.Duration, most/factor)
		for i := range times {
			start := time.Now()
			operation(i * (n / len(times)))
			times[i] = time.Since(start)
		}
		slices.Sort(times)
		return times[len(times)/2]
	}
	if few, many := median(most/factor), median(most); many > allowed*max(few, time.Microsecond) {
		t.Errorf("an operation takes %v among %d, and %v among %d", few, most/factor, many, most)
	}
}
