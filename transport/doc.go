// Package transport opens RDMA devices made of UDP sockets, and connects them.
//
// A [Device] makes the objects of the verbs level, which packages mr and qp
// define. It needs no kernel module, cgo or privilege.
//
// In every config a zero value means a good default. Where zero is also a real
// value the field is a pointer, and nil means the default.
package transport
