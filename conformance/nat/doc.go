// Package nat tests connections through NAT: on rocetest, and through Linux's own with nftables in
// network namespaces. Those tests skip without the ip and nft commands.
package nat
