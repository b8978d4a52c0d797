package files

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/transfer"
)

// Enough is under way to fill a long path, while some chunks wait for the disk.
const chunkBytes, chunksAtOnce = 4 << 20, 16

// A Progress is told the size of a copy, and returns what is told of each part that is done. That may be called from
// several goroutines at once.
type Progress func(size int64) (done func(bytes int))

// eachChunk calls move for each chunk of a file, several at a time, until one fails.
func eachChunk(ctx context.Context, size int64, progress Progress, move func(_ context.Context, buf []byte, offset int64) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var next atomic.Int64
	var movers sync.WaitGroup
	done := progress(size)
	for range min(chunksAtOnce, size/chunkBytes+1) {
		movers.Go(func() {
			buf := make([]byte, min(size, chunkBytes))
			for offset := next.Add(chunkBytes) - chunkBytes; offset < size && ctx.Err() == nil; offset = next.Add(chunkBytes) - chunkBytes {
				chunk := buf[:min(size-offset, chunkBytes)]
				if err := move(ctx, chunk, offset); err != nil {
					fail(err)
					return
				}
				done(len(chunk))
			}
		})
	}
	movers.Wait()
	return context.Cause(ctx)
}

// Get copies a name from one server, or from several replicas, to a local path. It returns the size.
func Get(ctx context.Context, client *transfer.Client, addrs []string, name, path string, progress Progress) (size int64, err error) {
	root, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return 0, err
	}
	defer root.Close()
	var from *transfer.Segment
	if len(addrs) == 1 { // which keeps the file that it has opened, even if that is replaced
		from, err = client.Open(ctx, addrs[0], name)
	} else {
		from, err = client.OpenReplicas(ctx, name, addrs...)
	}
	if err != nil {
		return 0, err
	}
	defer from.Close()
	to, err := newPart(root, filepath.Base(path))
	if err != nil {
		return 0, fmt.Errorf("cannot write %s: %w", path, err)
	}
	defer to.discard()
	err = eachChunk(ctx, from.Size(), progress, func(ctx context.Context, buf []byte, offset int64) error {
		err := client.Submit(ctx, from.Read(offset, buf)).Wait()
		if err == nil {
			_, err = to.WriteAt(buf, offset)
		}
		return err
	})
	if errors.Is(err, qp.RemoteOperationError) {
		return 0, fmt.Errorf("%q has changed during the copy, or its disk has failed; roce serve --log tells which", name)
	} else if err != nil {
		return 0, err
	}
	modified, _ := time.Parse(time.RFC3339Nano, from.Version()) // another server's versions are no times
	return from.Size(), to.commit(modified)
}

// A writeError is the failure of an operation on an upload. It leaves out the upload's own name, and that a
// rejection was of a notice, since neither means anything to the user.
type writeError struct {
	name, addr string
	to         *transfer.Segment
	result     error
}

func (e writeError) Unwrap() error { return errors.Unwrap(e.result) }

func (e writeError) Error() string {
	return fmt.Sprintf("cannot write %q at %s: %s", e.name, e.addr, strings.TrimPrefix(e.Unwrap().Error(), transfer.ErrRejected.Error()+": "))
}

// Put copies a local file to a name at each of some servers. None of them gives it that name before all have the
// whole of it. Put returns the size.
func Put(ctx context.Context, client *transfer.Client, addrs []string, path, name string, progress Progress) (size int64, _ error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return 0, cmp.Or(err, fmt.Errorf("%s is not a regular file", path))
	}
	from, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer from.Close()
	before, err := from.Stat()
	if err != nil {
		return 0, err
	}
	var targets []*transfer.Segment
	for _, addr := range addrs {
		request := fmt.Sprintf("%s%s %d %d %s", uploadMark, rand.Text(), before.Size(), before.ModTime().UnixNano(), name)
		to, err := client.Open(ctx, addr, request)
		if err != nil {
			return 0, fmt.Errorf("cannot write %q at %s: %w", name, addr, cmp.Or(errors.Unwrap(err), err))
		}
		defer to.Close()
		targets = append(targets, to)
	}
	atAll := func(ctx context.Context, op func(*transfer.Segment) transfer.Op) (failure error) {
		var ops []transfer.Op
		for _, to := range targets {
			ops = append(ops, op(to))
		}
		for i, err := range client.Submit(ctx, ops...).Results() {
			if err != nil && failure == nil {
				failure = writeError{name, addrs[i], targets[i], err}
			}
		}
		return failure
	}
	errChanged := fmt.Errorf("%s has changed during the copy", path)
	err = eachChunk(ctx, before.Size(), progress, func(ctx context.Context, buf []byte, offset int64) error {
		if _, err := from.ReadAt(buf, offset); errors.Is(err, io.EOF) {
			return errChanged
		} else if err != nil {
			return err
		}
		return atAll(ctx, func(to *transfer.Segment) transfer.Op { return to.Write(offset, buf) })
	})
	if failed, is := errors.AsType[writeError](err); is && errors.Is(err, qp.RemoteOperationError) {
		if why := client.Submit(ctx, failed.to.Notice([]byte("give up"))).Wait(); errors.Is(why, transfer.ErrRejected) {
			err = writeError{name, failed.addr, failed.to, why}
		}
	}
	if err != nil {
		return 0, err
	}
	// The files of /proc have a size of 0, whatever they hold.
	more, _ := from.ReadAt([]byte{0}, before.Size())
	if after, err := from.Stat(); err != nil || more > 0 || !after.ModTime().Equal(before.ModTime()) {
		return 0, cmp.Or(err, errChanged)
	}
	return before.Size(), atAll(ctx, func(to *transfer.Segment) transfer.Op { return to.Notice(nil) })
}
