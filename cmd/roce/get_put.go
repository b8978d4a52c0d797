package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/goroce/roce/cmd/internal/files"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

func newGetCommand() *cobra.Command {
	return newCopyCommand(&cobra.Command{
		Use:     "get SERVER[,SERVER...] NAME [FILE]",
		Short:   "Copy a file from roce serve, or from several replicas at once",
		Example: "  roce get --key-file roce.key store1,store2,store3 runs/17/model.bin",
	}, func(ctx context.Context, client *transfer.Client, servers []string, name, file string, progress files.Progress) (copied, error) {
		if file == "-" {
			return copied{}, errors.New("it cannot write to standard output, since the parts come in any order")
		}
		file = cmp.Or(file, ".")
		if info, err := os.Stat(file); err == nil && info.IsDir() {
			file = filepath.Join(file, path.Base(name))
		} else if os.IsPathSeparator(file[len(file)-1]) {
			return copied{}, fmt.Errorf("%s is not a directory", file)
		}
		n, err := files.Get(ctx, client, servers, name, file, progress)
		return copied{Name: name, File: file, Bytes: n}, err
	})
}

func newPutCommand() *cobra.Command {
	return newCopyCommand(&cobra.Command{
		Use:     "put SERVER[,SERVER...] FILE [NAME]",
		Short:   "Copy a file to roce serve --writable, or to several",
		Example: "  roce put --key-file roce.key store1,store2,store3 model.bin runs/17/",
	}, func(ctx context.Context, client *transfer.Client, servers []string, file, name string, progress files.Progress) (copied, error) {
		if name == "" || strings.HasSuffix(name, "/") {
			name += filepath.Base(file)
		}
		n, err := files.Put(ctx, client, servers, file, name, progress)
		return copied{Name: name, File: file, Bytes: n}, err
	})
}

type copied struct {
	Name    string  `json:"name"`
	File    string  `json:"file"`
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
}

// newCopyCommand makes cmd call do with its arguments, of which the last may be missing.
func newCopyCommand(cmd *cobra.Command, do func(_ context.Context, _ *transfer.Client, servers []string, from, to string, _ files.Progress) (copied, error)) *cobra.Command {
	device := deviceFlags{failFast: true}
	var certs certificateFlags
	var asJSON bool
	cmd.Long = cmd.Short + ".\nA SERVER is HOST, HOST:PORT, or as roce serve prints it. The copy gets its name only once it is whole."
	cmd.Args = cobra.RangeArgs(2, 3)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if device.tls, err = certs.load(cmd); err != nil {
			return err
		}
		servers, host, err := parseServers(args[0])
		if err != nil {
			return err
		}
		if len(servers) > 1 { // which may be on different networks, or not be there at all
			device.bind, host = cmp.Or(device.bind, ":0"), ""
		}
		return device.use(cmd, host, func(dev *transport.Device) error {
			client, start := transfer.NewClient(dev, transfer.ClientConfig{}), time.Now()
			defer client.Close()
			progress, endBar := progressOn(cmd.ErrOrStderr())
			result, err := do(cmd.Context(), client, servers, args[1], append(args, "")[2], progress)
			if endBar(); err != nil || !asJSON {
				return err
			}
			result.Seconds = time.Since(start).Seconds()
			return json.NewEncoder(cmd.OutOrStdout()).Encode(result)
		})
	}
	device.register(cmd)
	certs.register(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print what was copied, as JSON")
	return cmd
}

// parseServers returns the addresses in a list, and the first one's host.
func parseServers(list string) (addrs []string, firstHost string, _ error) {
	for _, addr := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' }) {
		host, _, err := net.SplitHostPort(addr)
		if err != nil {
			host = unbracket(addr)
			addr = net.JoinHostPort(host, fmt.Sprint(filesPort))
		}
		host, _, _ = strings.Cut(host, "+")
		addrs, firstHost = append(addrs, addr), cmp.Or(firstHost, host, "localhost")
	}
	if addrs == nil {
		return nil, "", errors.New("name a server")
	}
	return addrs, firstHost, nil
}

// progressOn draws a bar, if w is a terminal. The function that it returns ends the bar's line.
func progressOn(w io.Writer) (_ files.Progress, end func()) {
	var bar *progressbar.ProgressBar
	progress := func(size int64) func(int) {
		if f, is := w.(*os.File); !is || !term.IsTerminal(int(f.Fd())) || size == 0 {
			return func(int) {}
		}
		bar = progressbar.NewOptions64(size, progressbar.OptionSetWriter(w), progressbar.OptionShowBytes(true), progressbar.OptionThrottle(100*time.Millisecond))
		return func(n int) { _ = bar.Add(n) } // a broken terminal does not fail the copy
	}
	return progress, func() {
		if bar != nil {
			fmt.Fprintln(w)
		}
	}
}
