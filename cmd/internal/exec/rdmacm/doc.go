// Package rdmacm emulates /dev/infiniband/rdma_cm, the file through which librdmacm sets up RDMA connections.
// A host has one, for all its RDMA devices, whose connection managers do the work. Package abi explains the RDMA terms.
//
// A program creates IDs, which it binds, listens on and connects much like sockets. The outcomes arrive as
// events on a channel, which is one opening of the file. On the wire, a connection takes an exchange of three
// messages: a request (REQ), a reply (REP) and a confirmation (RTU, ready to use). A lookup (SIDR) instead
// asks which queue pair serves a datagram port.
//
// librdmacm changes the states of its queue pairs itself, so this package only tells it which attributes to
// set.
//
// Anything in a program's commands may be wrong or hostile.
package rdmacm
