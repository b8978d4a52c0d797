package udp

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
)

// watchInterval is how often addresses are listed where nothing announces them.
const watchInterval = time.Second

// Watch implements [link.Network]. Do not call stop from changed.
func (n Network) Watch(changed func()) (stop func(), err error) {
	if stop, err := subscribe(changed); err == nil {
		return stop, nil
	}
	return watchByListing(n.Addresses, changed)
}

func watchByListing(list func() ([]link.Address, error), changed func()) (stop func(), err error) {
	known, err := list()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() {
		ticks := time.Tick(watchInterval)
		for {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			if current, err := list(); err == nil && !slices.Equal(current, known) {
				known = current
				changed()
			}
		}
	})
	return func() {
		cancel()
		watcher.Wait()
	}, nil
}
