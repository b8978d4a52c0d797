// Command kv is a key-value store whose GETs never reach the server's program. Clients fetch slots of the
// server's table with RDMA READs, which the server's device answers by itself. Each slot has a seqlock: a
// version number that shows the reader whether a write overlapped its read. PUTs are ordinary messages, which
// the server's program handles.
//
//	kv serve
//	kv put ADDR KEY VALUE
//	kv get ADDR KEY
//
// The server prints its ADDR. Across hosts, give each end -bind with its own IP address.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"

	"github.com/goroce/roce/transport"
)

func main() {
	bind := flag.String("bind", "127.0.0.1:0", "the device's `IP[:UDPPORT]`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *bind, flag.Args(), os.Stdout)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, bind string, args []string, out io.Writer) error {
	dev, err := transport.Open(transport.Config{Addr: bind, FailFast: true})
	if err != nil {
		return err
	}
	defer dev.Close()

	switch {
	case len(args) == 1 && args[0] == "serve":
		s, err := listen(dev, ":7471")
		if err != nil {
			return err
		}
		fmt.Fprintln(out, s.listener.Addr())
		return s.serve(ctx)

	case len(args) == 4 && args[0] == "put":
		c, err := dial(ctx, dev, args[1])
		if err != nil {
			return err
		}
		defer c.conn.Close()
		return c.put(ctx, args[2], args[3])

	case len(args) == 3 && args[0] == "get":
		c, err := dial(ctx, dev, args[1])
		if err != nil {
			return err
		}
		defer c.conn.Close()
		value, err := c.get(ctx, args[2])
		if err == nil {
			fmt.Fprintln(out, value)
		}
		return err
	}
	return errors.New("usage: kv [-bind IP] serve | put ADDR KEY VALUE | get ADDR KEY")
}
