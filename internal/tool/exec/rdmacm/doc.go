// Package rdmacm is /dev/infiniband/rdma_cm as librdmacm knows it, on our connection manager. The
// library moves its queue pairs itself, so this package only tells it their attributes.
//
// All in a program's commands may be wrong or hostile.
package rdmacm
