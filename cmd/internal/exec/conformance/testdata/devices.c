// These scenarios look at devices, or have "roce fault" strike them. Those that say so run on rxe too.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rig.h"

#define RXE0 "/sys/class/infiniband/rxe0"
#define HOME "/sys/devices/virtual/infiniband/rxe0"

static int holds(int fd, const char *text)
{
	char got[64] = "";
	return fd >= 0 && read(fd, got, sizeof got - 1) > 0 && !close(fd) && !strcmp(got, text);
}

static int leads_to(const char *path, const char *whole)
{
	char got[PATH_MAX];
	return realpath(path, got) && !strcmp(got, whole);
}

static int is_in(const char *folder)
{
	char got[PATH_MAX];
	return getcwd(got, sizeof got) && !strcmp(got, folder);
}

// This runs on rxe too.
static void paths(void)
{
	const char *active = "4: ACTIVE\n";
	struct stat info;
	struct statx more;
	char text[PATH_MAX] = "";
	WANT(leads_to(RXE0, HOME) && leads_to(RXE0 "/../..", "/sys/devices/virtual") && leads_to(RXE0 "/subsystem/rxe0/ports/..", HOME));
	WANT(readlink(RXE0, text, 5) == 5 && !strcmp(text, "../..") && readlink(HOME, text, 99) < 0 && errno == EINVAL);
	WANT(!lstat(RXE0, &info) && S_ISLNK(info.st_mode) && !lstat(RXE0 "/", &info) && S_ISDIR(info.st_mode));
	WANT(!statx(AT_FDCWD, "/dev//infiniband/./uverbs0", 0, STATX_TYPE, &more) && S_ISCHR(more.stx_mode) && more.stx_rdev_major == 231);
	WANT(!access(RXE0, F_OK) && !access(RXE0 "/ports", R_OK | X_OK) && !eaccess("/dev/infiniband/rdma_cm", W_OK));
	WANT(access(RXE0 "/node_guid", X_OK) && errno == EACCES && access(RXE0 "/none", F_OK) && errno == ENOENT);
	WANT(stat(RXE0 "/node_guid/", &info) && errno == ENOTDIR);
	WANT(open(RXE0 "/node_guid", O_WRONLY) < 0 && errno == EACCES && open(RXE0, O_RDONLY | O_NOFOLLOW) < 0 && errno == ELOOP);
	WANT(holds(syscall(SYS_openat2, AT_FDCWD, RXE0 "/ports/1/state", &(struct open_how){0}, sizeof(struct open_how)), active));

	int fd = open("/dev/infiniband/uverbs0", O_RDWR | O_NONBLOCK), sys = open("/sys", O_PATH), port = open(RXE0 "/ports/1", O_PATH);
	WANT(!fstat(fd, &info) && S_ISCHR(info.st_mode) && !fcntl(fd, F_GETFD));
	WANT(holds(openat(sys, "class/infiniband/rxe0/ports/1/state", O_RDONLY), active) && holds(openat(port, "../1/state", O_RDONLY), active));
	WANT(!fstatat(port, "../../../../net/lo", &info, 0) && S_ISDIR(info.st_mode));

	int lowest = dup(0);
	WANT(!close(lowest) && !chdir(RXE0 "/ports") && is_in(HOME "/ports") && holds(open("1/state", O_RDONLY), active) && dup(0) == lowest);
	WANT(chdir("1/state") && errno == ENOTDIR && !chdir("../../..") && is_in("/sys/devices/virtual"));
	WANT(!fchdir(port) && is_in(HOME "/ports/1") && !system("grep -q ACTIVE state"));
	WANT(!chdir("/dev") && !stat("infiniband/uverbs0", &info) && S_ISCHR(info.st_mode));
	WANT(!chdir("infiniband") && !stat("uverbs0", &info) && S_ISCHR(info.st_mode) && !chdir("/") && is_in("/"));
}

static void ignore(int signal) { (void)signal; }

static void chdir_with_signals(void)
{
	WANT(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
	WANT(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL));
	for (int i = 0; i < 300; i++)
		WANT(!chdir(RXE0) && is_in(HOME) && !chdir("/") && is_in("/"));
	sigset_t blocked;
	WANT(!sigprocmask(SIG_BLOCK, NULL, &blocked) && sigisemptyset(&blocked) && dup(0) == 3);
}

// This runs on rxe too.
static void netlink(void)
{
	errno = 0;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	WANT(devices && devices[0] && errno == 0);
	WANT(ibv_get_device_index(devices[0]) >= 0 && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
}

static long counter(int fd)
{
	char text[32] = "";
	WANT(pread(fd, text, sizeof text - 1, 0) > 0);
	return atol(text);
}

static void live_counters(void)
{
	struct rig r = connected();
	const char *name = RXE0 "/ports/1/hw_counters/sent_pkts";
	int kept = open(name, O_RDONLY);
	WANT(counter(kept) < SIZE / 1024 && write_all(&r, r.to->rkey) == IBV_WC_SUCCESS);
	while (counter(kept) < SIZE / 1024)
		usleep(1000);
	WANT(write_all(&r, r.to->rkey) == IBV_WC_SUCCESS && counter(open(name, O_RDONLY)) >= 2 * SIZE / 1024);
}

static void fault(const char *format, ...)
{
	char line[100] = "roce fault ";
	va_list arguments;
	va_start(arguments, format);
	vsprintf(line + strlen(line), format, arguments);
	va_end(arguments);
	WANT(!system(line));
}

// The event must be there already, since the command has returned.
static enum ibv_event_type next_event(struct rig *r)
{
	struct ibv_async_event event;
	WANT(!fcntl(r->context->async_fd, F_SETFL, O_NONBLOCK) && !ibv_get_async_event(r->context, &event));
	ibv_ack_async_event(&event);
	return event.event_type;
}

static struct rdma_cm_event next_cm_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event, copy;
	WANT(!rdma_get_cm_event(channel, &event));
	copy = *event;
	WANT(!rdma_ack_cm_event(event));
	return copy;
}

static struct sockaddr *address(const char *ip, int port)
{
	struct sockaddr_in *addr = malloc(sizeof *addr);
	*addr = (struct sockaddr_in){AF_INET, htons(port), {inet_addr(ip)}, {0}};
	return (struct sockaddr *)addr;
}

static int is_at(struct sockaddr *addr, const char *ip) { return ((struct sockaddr_in *)addr)->sin_addr.s_addr == inet_addr(ip); }

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, const char *ip, int port)
{
	struct rdma_cm_id *id;
	WANT(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && (!ip || !rdma_bind_addr(id, address(ip, port))));
	return id;
}

static void port_down(void)
{
	struct rig r = connected();
	struct ibv_port_attr port;
	fault("down rxe0");
	WANT(next_event(&r) == IBV_EVENT_PORT_ERR && !ibv_query_port(r.context, 1, &port) && port.state == IBV_PORT_DOWN);
	WANT(holds(open(RXE0 "/ports/1/state", O_RDONLY), "1: DOWN\n") && write_all(&r, r.to->rkey) == IBV_WC_RETRY_EXC_ERR);
	fault("up rxe0");
	WANT(next_event(&r) == IBV_EVENT_PORT_ACTIVE && holds(open(RXE0 "/ports/1/hw_counters/link_downed", O_RDONLY), "1\n"));
	r = connected();
	copy(&r);
}

static void removal(void)
{
	struct rig r = connected();
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id = new_id(channel, getenv("ROCE_ADDR"), 0);
	struct ibv_port_attr port;
	fault("remove rxe0");
	WANT(next_event(&r) == IBV_EVENT_DEVICE_FATAL && next_cm_event(channel).event == RDMA_CM_EVENT_DEVICE_REMOVAL);
	WANT(ibv_query_port(r.context, 1, &port) == EIO && post(&r, IBV_WR_RDMA_WRITE, 8, r.to->rkey) == EIO);
	WANT(ibv_get_cq_event(r.channel, &r.cq, &(void *){0})); // which must not wait
	WANT(rdma_listen(id, 1) && errno == ENODEV && !rdma_destroy_id(id));
	WANT(!ibv_get_device_list(NULL)[0] && access(RXE0, F_OK) && access("/dev/infiniband/uverbs0", F_OK));
}

static void qp_error(void)
{
	struct rig r = connected();
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	fault("qp rxe0 %#x", r.qp->qp_num);
	WANT(next_event(&r) == IBV_EVENT_QP_FATAL && write_all(&r, r.to->rkey) == IBV_WC_WR_FLUSH_ERR);
	WANT(!ibv_query_qp(r.peer, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_RTR);
}

static void failed_verbs(void)
{
	struct rig r = connected();
	struct ibv_wc wc;
	struct rdma_cm_id *id = new_id(rdma_create_event_channel(), "0.0.0.0", 0);
	fault("verb ibv_reg_mr ENOMEM --nth 2");
	fault("verb ibv_post_send eio rxe0");
	fault("verb rdma_listen %d", EADDRINUSE);
	WANT(ibv_reg_mr(r.pd, map(), 1, 0) && !ibv_reg_mr(r.pd, map(), 1, 0) && errno == ENOMEM && ibv_reg_mr(r.pd, map(), 1, 0));
	WANT(rdma_listen(id, 1) && errno == EADDRINUSE && !rdma_listen(id, 1));
	// The request that has failed must not go with the next.
	WANT(post(&r, IBV_WR_RDMA_WRITE, SIZE, r.to->rkey) == EIO && !post(&r, IBV_WR_RDMA_WRITE, 1, r.to->rkey));
	WANT(next_status(&r) == IBV_WC_SUCCESS && ((char *)r.to->addr)[0] && !((char *)r.to->addr)[1] && !ibv_poll_cq(r.cq, 1, &wc));
}

static void *post_one(void *r)
{
	WANT(!post(r, IBV_WR_RDMA_WRITE, 1, ((struct rig *)r)->to->rkey) && next_status(r) == IBV_WC_SUCCESS);
	return NULL;
}

// The doorbell does not tell which thread's requests would have to be taken back.
static void shared_queue_pair(void)
{
	struct rig r = connected();
	pthread_t other;
	WANT(!pthread_create(&other, NULL, post_one, &r) && !pthread_join(other, NULL));
	fault("verb ibv_post_send EIO");
	post_one(&r);
}

static void drained(void)
{
	struct rig r = connected();
	struct ibv_async_event event;
	struct ibv_wc wc;
	WANT(!post(&r, IBV_WR_RDMA_WRITE, 64, r.to->rkey));
	while (!*(volatile char *)r.to->addr)
		usleep(20);
	WANT(!ibv_modify_qp(r.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1}, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	while (!ibv_get_async_event(r.context, &event) && event.event_type != IBV_EVENT_SQ_DRAINED)
		ibv_ack_async_event(&event);
	WANT(ibv_poll_cq(r.cq, 1, &wc) == 1);
}

// call returns the event that follows a request from an address, or from none, to port 7000.
static struct rdma_cm_event call(struct rdma_event_channel *channel, const char *from, const char *to, struct rdma_cm_id **id)
{
	*id = new_id(channel, from, 0);
	WANT(!rdma_resolve_addr(*id, NULL, address(to, 7000), 1000) && next_cm_event(channel).event == RDMA_CM_EVENT_ADDR_RESOLVED);
	WANT(!rdma_resolve_route(*id, 1000) && next_cm_event(channel).event == RDMA_CM_EVENT_ROUTE_RESOLVED);
	WANT(!rdma_connect(*id, &(struct rdma_conn_param){.qp_num = 17}));
	return next_cm_event(channel);
}

static int is_on(struct rdma_cm_id *id, const char *device) { return !strcmp(id->verbs->device->name, device); }

static void three_devices(void)
{
	char *a = strtok(strdup(getenv("ROCE_ADDRS")), " "), *b = strtok(NULL, " "), *c = strtok(NULL, " ");
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *at_b = new_id(channel, b, 7000), *at_c = new_id(channel, c, 7000), *id;
	WANT(is_on(at_b, "rxe1") && is_on(at_c, "rxe2") && !rdma_listen(at_b, 4) && !rdma_listen(at_c, 4));
	struct rdma_cm_event e = call(channel, a, c, &id);
	WANT(e.listen_id == at_c && is_on(id, "rxe0") && is_on(e.id, "rxe2") && is_at(rdma_get_peer_addr(e.id), a));
	WANT(call(channel, NULL, b, &id).listen_id == at_b && is_on(id, "rxe1"));
	WANT(call(channel, b, a, &id).event == RDMA_CM_EVENT_REJECTED);
	WANT(!rdma_destroy_id(at_b) && !rdma_destroy_id(at_c) && !rdma_listen(new_id(channel, "0.0.0.0", 7000), 4));
	e = call(channel, c, b, &id);
	WANT(e.event == RDMA_CM_EVENT_CONNECT_REQUEST && is_on(e.id, "rxe1") && is_at(rdma_get_local_addr(e.id), b));
}

// This runs in an inner host, while the outermost is at 127.0.0.1.
static void other_host(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener = new_id(channel, "0.0.0.0", 7000), *id;
	WANT(!rdma_listen(listener, 4) && call(channel, NULL, "127.0.0.1", &id).event == RDMA_CM_EVENT_REJECTED);
	WANT(!rdma_destroy_id(listener) && !rdma_listen(new_id(channel, "127.0.0.1", 7000), 4));
	WANT(call(channel, NULL, "127.0.0.1", &id).event == RDMA_CM_EVENT_CONNECT_REQUEST);
}

// ALIAS is an address of the machine, while the device is on loopback.
static void bound_address(void)
{
	const char *ip = getenv("ALIAS");
	struct rdma_event_channel *channel = rdma_create_event_channel();
	for (int wild = 0; wild < 2; wild++) {
		struct rdma_cm_id *listener = new_id(channel, wild ? "0.0.0.0" : ip, 7000), *id;
		WANT(!rdma_listen(listener, 4));
		struct rdma_cm_event e = call(channel, ip, ip, &id);
		WANT(is_at(rdma_get_local_addr(id), ip) && is_at(rdma_get_local_addr(e.id), ip) && is_at(rdma_get_peer_addr(e.id), ip));
		WANT(!rdma_destroy_id(listener));
	}
}

#ifdef WITH_ADDRINFO
static void addrinfo(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id = new_id(channel, NULL, 0);
	struct rdma_addrinfo *found, hints = {.ai_flags = RAI_DNS, .ai_family = AF_INET, .ai_port_space = RDMA_PS_TCP};
	WANT(!rdma_resolve_addrinfo(id, "127.0.0.1", "7000", &hints) && next_cm_event(channel).event == RDMA_CM_EVENT_ADDRINFO_RESOLVED);
	WANT(!rdma_query_addrinfo(id, &found) && is_at(found->ai_dst_addr, "127.0.0.1"));
	WANT(!rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 5, 1ull << 40));
	struct rdma_cm_event e = next_cm_event(channel);
	WANT(e.event == RDMA_CM_EVENT_USER && e.status == 5 && e.param.arg == 1ull << 40);
}
#endif

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		SCENARIO(paths), SCENARIO(chdir_with_signals), SCENARIO(netlink), SCENARIO(live_counters), SCENARIO(port_down),
		SCENARIO(removal), SCENARIO(qp_error), SCENARIO(failed_verbs), SCENARIO(three_devices), SCENARIO(bound_address),
		SCENARIO(shared_queue_pair), SCENARIO(drained), SCENARIO(other_host),
#ifdef WITH_ADDRINFO
		SCENARIO(addrinfo),
#endif
		{0},
	};
	WANT(argc == 2);
	return play(scenarios, argv[1]);
}
