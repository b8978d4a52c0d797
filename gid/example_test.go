package gid_test

import (
	"fmt"
	"log"
	"net/netip"

	"github.com/goroce/roce/gid"
)

func ExampleTable() {
	table := gid.NewTable(16)
	for _, addr := range []string{"fe80::1", "10.0.0.1"} {
		g := gid.FromAddr(netip.MustParseAddr(addr))
		if _, err := table.Add(gid.Entry{GID: g, Type: gid.RoCEv2, Interface: 2}); err != nil {
			log.Fatal(err)
		}
	}
	table.SetPort(1024, gid.PortActive)

	for index, entry := range table.All() {
		fmt.Println(index, entry.GID, entry.Type)
	}
	fmt.Println(table.Find(gid.FromAddr(netip.MustParseAddr("10.0.0.1")), gid.RoCEv2, 0))
	port := table.Port()
	fmt.Printf("%#x %d %v\n", port.SubnetPrefix, port.MTU, port.State)
	// Output:
	// 0 fe80::1 RoCE v2
	// 1 ::ffff:10.0.0.1 RoCE v2
	// 1 true
	// 0xfe80000000000000 1024 PORT_ACTIVE
}
