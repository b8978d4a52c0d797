package engine

import (
	"iter"
	"sync"
)

// A table is a map that the packet path reads without a lock: a [sync.Map] with types.
type table[K comparable, V any] struct{ m sync.Map }

// get returns nil if there is no such key.
func (t *table[K, V]) get(key K) *V {
	found, _ := t.m.Load(key)
	value, _ := found.(*V)
	return value
}

func (t *table[K, V]) getOrPut(key K, value *V) *V {
	found, _ := t.m.LoadOrStore(key, value)
	return found.(*V)
}

func (t *table[K, V]) put(key K, value *V) { t.m.Store(key, value) }

func (t *table[K, V]) remove(key K) { t.m.Delete(key) }

func (t *table[K, V]) all() iter.Seq2[K, *V] {
	return func(yield func(K, *V) bool) {
		t.m.Range(func(key, value any) bool { return yield(key.(K), value.(*V)) })
	}
}
