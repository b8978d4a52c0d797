// This library is preloaded at both ends of a stock tool. It makes them wait for each other where the tool
// leaves the order to chance, and so would fail now and then on any device. Each end adds a letter for what it
// has done to the file that OURS names, and reads the file that THEIRS names. HOLD says which calls wait.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(f, version) ((typeof(f) *)dlvsym(RTLD_NEXT, #f, version))

enum { LISTENED = 'l', FINISHED = 'f' };

static void tell(char what)
{
	int fd = open(getenv("OURS"), O_WRONLY | O_APPEND);
	if (write(fd, &what, 1) != 1 || close(fd))
		abort();
}

static void await(char what, int times)
{
	for (int seen = 0; seen < times; usleep(1000)) {
		int fd = open(getenv("THEIRS"), O_RDONLY);
		char letter;
		for (seen = 0; read(fd, &letter, 1) == 1;)
			seen += letter == what;
		if (close(fd))
			abort();
	}
}

static bool holds(const char *calls) { return strstr(getenv("HOLD"), calls); }

// HOLD=connect: with -R, perftest's server tells the client to connect, and only then listens. A client that
// is quicker is rejected.

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	int result = REAL(rdma_listen, "RDMACM_1.0")(id, backlog);
	tell(LISTENED);
	return result;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	static int connects;
	if (holds("connect"))
		await(LISTENED, ++connects);
	return REAL(rdma_connect, "RDMACM_1.0")(id, param);
}

// A tool that leaves as soon as it is done cannot repeat its last packet, and its peer waits in vain if that
// is lost.

__attribute__((destructor)) static void finish(void)
{
	static int finished;
	if (!finished++) {
		tell(FINISHED);
		await(FINISHED, 1);
	}
}

// HOLD=qp: that packet is the acknowledgement of a message.

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (holds("qp") && mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_ERR)
		finish();
	return REAL(ibv_modify_qp, "IBVERBS_1.1")(qp, attr, mask);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	if (holds("qp") && qp->state == IBV_QPS_RTS)
		finish();
	return REAL(ibv_destroy_qp, "IBVERBS_1.1")(qp);
}

// HOLD=id: it is the request to disconnect, or the reply.

int rdma_destroy_id(struct rdma_cm_id *id)
{
	if (holds("id") && rdma_get_dst_port(id))
		finish();
	return REAL(rdma_destroy_id, "RDMACM_1.0")(id);
}
