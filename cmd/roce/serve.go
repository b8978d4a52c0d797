package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/files"
	"github.com/goroce/roce/transport"
)

const filesPort = 7471

func newServeCommand() *cobra.Command {
	var device deviceFlags
	var certs certificateFlags
	var port uint16
	var writable, cleartext bool
	cmd := &cobra.Command{
		Use:   "serve DIR",
		Short: "Serve the files of a directory to roce get and roce put",
		Long: `Serve the files under a directory, until interrupted. No name or link leads out of it.
Without a key or certificates it serves only this host, unless it is given --cleartext.`,
		Example: `  roce serve --key-file roce.key /data
  roce serve --cert node.pem --cert-key node-key.pem --ca ca.pem --writable /data`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if device.tls, err = certs.load(cmd); err != nil {
				return err
			}
			if device.key == nil && device.tls == nil && !cleartext {
				if device.bind = cmp.Or(device.bind, "127.0.0.1"); !boundIP(device.bind).IsLoopback() {
					return errors.New("anybody who can reach that address could use the files; give --key-file or certificates, or else --cleartext")
				}
			}
			root, err := os.OpenRoot(args[0])
			if err != nil {
				return err
			}
			defer root.Close()
			return device.use(cmd, "", func(dev *transport.Device) error {
				server, err := files.Serve(dev, fmt.Sprint(":", port), root, writable)
				if err != nil {
					return err
				}
				defer server.Close()
				fmt.Fprintf(cmd.OutOrStdout(), "serving %s at %v\n", args[0], server.Addr())
				<-cmd.Context().Done()
				return nil
			})
		},
	}
	device.register(cmd)
	certs.register(cmd)
	cmd.Flags().Uint16Var(&port, "port", filesPort, "the service `PORT`, which is no UDP or TCP port")
	cmd.Flags().BoolVar(&writable, "writable", false, "let clients add and replace files")
	cmd.Flags().BoolVar(&cleartext, "cleartext", false, "serve other hosts without encryption, and so anybody who can reach this one")
	return cmd
}
