// Each scenario is something that is hard for a supervisor. The program runs the
// one that it is told to, and fails at the first result that is wrong.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static void *plain(void *unused)
{
	struct rig r = connected();
	copy(&r);
	return unused;
}

static void threads(void)
{
	pthread_t all[8];
	for (int i = 0; i < 8; i++)
		WANT(!pthread_create(&all[i], NULL, plain, NULL));
	for (int i = 0; i < 8; i++)
		WANT(!pthread_join(all[i], NULL));
}

static void duplicate(void)
{
	struct rig r = connected();
	int original = r.context->cmd_fd;
	WANT((r.context->cmd_fd = dup(original)) >= 0 && !close(original));
	WANT(ftruncate(r.context->cmd_fd, 0) && errno == EPERM);
	copy(&r);
}

// The program's own files must work under the numbers that are kept for the device.
static void high_descriptor(void)
{
	int ends[2];
	char text[16] = "sixteen bytes...", back[16];
	struct stat info;
	WANT(!pipe(ends) && dup2(ends[1], 1023) == 1023);
	plain(NULL);
	WANT(write(1023, text, 16) == 16 && read(ends[0], back, 16) == 16 && !memcmp(text, back, 16));
	WANT(!fstat(1023, &info) && S_ISFIFO(info.st_mode));
	WANT(dup(1023) < 768);
	WANT(stat("/no/such/file", &info) && errno == ENOENT);
	WANT(open((char *)8, O_RDONLY) < 0 && errno == EFAULT);
}

static atomic_int handled;
static void count(int signal) { handled += signal > 0; }

static void handle(int signal, int flags) { WANT(!sigaction(signal, &(struct sigaction){.sa_handler = count, .sa_flags = flags}, NULL)); }
static void tick(long microseconds) { WANT(!setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL)); }

static void mask_ticks(int how)
{
	sigset_t set;
	WANT(!sigemptyset(&set) && !sigaddset(&set, SIGALRM) && !pthread_sigmask(how, &set, NULL));
}

static void await_exit(pid_t child)
{
	int status;
	WANT(waitpid(child, &status, 0) == child && status == 0);
}

// Makes each kind of call that is trapped, and cannot block, until many ticks have come.
static void *endure_ticks(void *unused)
{
	struct stat info;
	int ends[2], fd;
	char text[16] = {};
	WANT(!pipe(ends) && dup2(ends[1], 1000) == 1000);
	tick(1000);
	for (handled = 0; handled < 50;) {
		WANT(!stat("/", &info) && !fstat(1000, &info) && !access("/dev/null", R_OK | W_OK));
		WANT((fd = open("/dev/null", O_RDONLY)) >= 0 && !close(fd) && (fd = dup(1000)) >= 0 && !close(fd));
		WANT(!munmap(map(), SIZE) && signal(SIGUSR2, SIG_IGN) != SIG_ERR);
		if (prctl(PR_GET_DUMPABLE))
			WANT(write(1000, text, 16) == 16 && read(ends[0], text, 16) == 16);
	}
	tick(0);
	return unused;
}

// A verb that was interrupted and then repeated would count twice, or fail with EINVAL.
static void signals(void)
{
	struct rig r = connected();
	struct ibv_sge sge = {(uintptr_t)r.from->addr, 8, r.from->lkey};
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sg_list = &sge, .num_sge = 1, .wr.atomic = {(uintptr_t)r.to->addr, 1, 0, r.to->rkey},
	};
	struct ibv_pd *pd;
	uint64_t posts = 0;
	for (int flags = SA_RESTART; flags >= 0; flags -= SA_RESTART) {
		handle(SIGALRM, flags);
		tick(1000);
		for (handled = 0; handled < 150; posts++) {
			WANT((pd = ibv_alloc_pd(r.context)) && !ibv_dealloc_pd(pd));
			WANT(!ibv_post_send(r.qp, &wr, &bad) && next_status(&r) == IBV_WC_SUCCESS);
		}
	}
	WANT(*(uint64_t *)r.to->addr == posts);
}

static pthread_barrier_t handler_is_set;

static void *endure_ticks_later(void *unused)
{
	pthread_barrier_wait(&handler_is_set);
	mask_ticks(SIG_UNBLOCK);
	return endure_ticks(unused);
}

// A handler also applies to threads that are older or younger than it is, and to children.
static void shared_handler(void)
{
	pthread_t thread;
	mask_ticks(SIG_BLOCK);
	WANT(!pthread_barrier_init(&handler_is_set, NULL, 2));
	for (int older = 1; older >= 0; older--) {
		WANT(!pthread_create(&thread, NULL, endure_ticks_later, NULL));
		if (older)
			handle(SIGALRM, 0);
		pthread_barrier_wait(&handler_is_set);
		WANT(!pthread_join(thread, NULL));
	}
	mask_ticks(SIG_UNBLOCK);
	pid_t child = fork();
	if (child == 0)
		exit(endure_ticks(NULL) != NULL);
	await_exit(child);
}

static void undumpable_signals(void)
{
	WANT(!prctl(PR_SET_DUMPABLE, 0));
	handle(SIGALRM, 0);
	endure_ticks(NULL);
}

// Calls that would block without a supervisor must still be interrupted.
static void blocked_calls(void)
{
	char name[32], text[16] = {};
	int ends[2];
	sprintf(name, "fifo.%d", getpid());
	WANT(!mkfifo(name, 0600) && !pipe(ends) && dup2(ends[1], 1000) == 1000);
	handle(SIGALRM, 0);
	tick(10000);
	WANT(open(name, O_RDONLY) < 0 && errno == EINTR && !unlink(name));
	WANT(read(ends[0], text, 16) < 0 && errno == EINTR);
	int written = 0;
	while (write(1000, text, 16) == 16)
		written += 16;
	WANT(errno == EINTR && written > fcntl(1000, F_GETPIPE_SZ) - getpagesize());
	WANT(epoll_wait(epoll_create(1), &(struct epoll_event){}, 1, -1) < 0 && errno == EINTR);
}

// A traced process is woken by signals that it ignores.
static void ignored_signals(void)
{
#ifdef __x86_64__
	sigset_t none, after;
	handle(SIGUSR1, 0);
	WANT(signal(SIGALRM, SIG_IGN) != SIG_ERR && !sigemptyset(&none));
	pid_t parent = getpid(), child = fork();
	if (child == 0) {
		while (!kill(parent, SIGWINCH) && !kill(parent, SIGALRM))
			usleep(1000);
		exit(0);
	}
	WANT(epoll_wait(epoll_create(1), &(struct epoll_event){}, 1, 50) == 0);
	WANT(sigtimedwait(&none, NULL, &(struct timespec){0, 50000000}) < 0 && errno == EAGAIN);
	WANT(!sigprocmask(SIG_BLOCK, NULL, &after) && !sigismember(&after, SIGALRM) && !sigismember(&after, SIGWINCH));
	WANT(!kill(child, SIGKILL));
#endif
}

// Python's unbuffered output does not look at the count, so a write that a child's end cuts short loses data.
static void whole_transfers(void)
{
#ifdef __x86_64__
	enum { PIECE = 1 << 17 };
	static char sent[1 << 20], got[sizeof sent];
	ssize_t count;
	int ends[2];
	for (size_t i = 0; i < sizeof sent; i++)
		sent[i] = i % 101;
	handle(SIGALRM, 0);
	WANT(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	pid_t parent = getpid(), child = fork();
	if (child == 0) {
		WANT(!close(ends[0]));
		for (size_t at = 0; at < 3 * sizeof sent; at += PIECE) {
			char *piece = got + at % sizeof sent;
			WANT(!usleep(1000) && !kill(parent, SIGWINCH) && !usleep(1000));
			WANT((at < 2 * sizeof sent ? recv(ends[1], piece, PIECE, MSG_WAITALL) : write(ends[1], piece, PIECE)) == PIECE);
		}
		exit(memcmp(sent, got, sizeof sent) != 0);
	}
	WANT(write(ends[0], sent, sizeof sent) == sizeof sent && send(ends[0], sent, sizeof sent, 0) == sizeof sent);
	WANT(recv(ends[0], got, sizeof got, MSG_WAITALL) == sizeof got && !memcmp(sent, got, sizeof sent));
	await_exit(child);

	// A stop may cut the call short, but no byte goes twice.
	if ((child = fork()) == 0) {
		WANT(!close(ends[0]));
		for (size_t at = 0;; at = (at + count) % sizeof sent)
			WANT((count = write(ends[1], sent + at, sizeof sent - at)) > 0);
	}
	for (size_t i = 0, at = 0; i < 50; i++, at = (at + PIECE) % sizeof sent) {
		WANT(recv(ends[0], got, PIECE, MSG_WAITALL) == PIECE && !memcmp(got, sent + at, PIECE));
		WANT(!usleep(100) && !kill(child, SIGCHLD) && !kill(child, SIGSTOP) && !usleep(200) && !kill(child, SIGCONT));
	}
	WANT(!kill(child, SIGKILL));

	// A signal with a handler still ends the call.
	if ((child = fork()) == 0)
		exit(usleep(5000));
	tick(20000);
	count = write(ends[0], sent, sizeof sent);
	WANT(count > 0 && count < (ssize_t)sizeof sent && handled);
#endif
}

static void job_control(void)
{
	int status, ends[2];
	char byte;
	handle(SIGUSR1, 0);
	WANT(!pipe2(ends, O_NONBLOCK));
	pid_t child = fork();
	if (child == 0)
		exit(raise(SIGSTOP) || write(ends[1], "", 1) != 1 || handled != 1);
	WANT(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status) && WSTOPSIG(status) == SIGSTOP);
	WANT(!kill(child, SIGUSR1) && !usleep(20000) && read(ends[0], &byte, 1) < 0 && !kill(child, SIGCONT));
	await_exit(child);
}

// The program's own tracers get the threads that they ask for, wherever those are, and give them back.
static void debuggers(void)
{
	int status;
	handle(SIGALRM, 0);
	pid_t child = fork();
	if (child == 0)
		exit(ptrace(PTRACE_TRACEME, 0, 0, 0) != 0);
	await_exit(child);
	for (int where = 0; where < 3; where++) {
		int ends[2];
		char byte;
		struct rdma_cm_event *event;
		WANT(!pipe(ends));
		if ((child = fork()) == 0) {
			struct rdma_event_channel *channel = rdma_create_event_channel();
			prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); // which only Yama knows
			WANT(channel && write(ends[1], "", 1) == 1);
			exit(where == 0 ? pause() : where == 1 ? raise(SIGSTOP) : rdma_get_cm_event(channel, &event));
		}
		WANT(read(ends[0], &byte, 1) == 1 && (where != 1 || waitpid(child, &status, WUNTRACED) == child));
		WANT(!ptrace(where ? PTRACE_SEIZE : PTRACE_ATTACH, child, 0, 0) && !kill(child, SIGKILL));
		do
			WANT(waitpid(child, &status, 0) == child);
		while (WIFSTOPPED(status));
	}
	pid_t parent = getpid();
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	if ((child = fork()) == 0)
		exit(ptrace(PTRACE_SEIZE, parent, 0, 0) != 0);
	await_exit(child);
	WANT(!stat("/", &(struct stat){}));
	endure_ticks(NULL);
	if ((child = fork()) == 0)
		exit(ptrace(PTRACE_TRACEME, 0, 0, 0) || raise(SIGSTOP) || stat("/", &(struct stat){}) || endure_ticks(NULL));
	WANT(waitpid(child, &status, 0) == child && WIFSTOPPED(status) && !ptrace(PTRACE_DETACH, child, 0, 0));
	await_exit(child);
}

static atomic_int wait_result;

static void *await_event(void *channel)
{
	struct rdma_cm_event *event;
	wait_result = rdma_get_cm_event(channel, &event) ? errno : -1;
	return NULL;
}

// A wait for an event ends just as a read would: for a signal to its own thread, whose handler lacks SA_RESTART.
static void interrupted_wait(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;
	pthread_t waiter;
	WANT(channel && !pthread_create(&waiter, NULL, await_event, channel));
	mask_ticks(SIG_BLOCK);
	handle(SIGALRM, SA_RESTART);
	for (tick(2000); handled < 3 && !wait_result;)
		usleep(1000);
	WANT(!usleep(1000) && !wait_result);
	handle(SIGALRM, 0);
	WANT(!pthread_join(waiter, NULL) && wait_result == EINTR);
	mask_ticks(SIG_UNBLOCK);
	WANT(rdma_get_cm_event(channel, &event) && errno == EINTR);
	WANT(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	for (handled = 0; handled < 20;)
		WANT(rdma_get_cm_event(channel, &event) && errno == EAGAIN);
}

static int bind_port(void)
{
	struct rdma_cm_id *id;
	struct sockaddr_in addr = {.sin_family = AF_INET, .sin_port = htons(5000)};
	WANT(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	int failed = rdma_bind_addr(id, (struct sockaddr *)&addr);
	if (failed)
		WANT(errno == EADDRNOTAVAIL && !rdma_destroy_id(id));
	return failed;
}

// A child takes a port, and registers memory in the context that it has inherited.
// Then it is killed, or runs another program.
static void departure(int by_exec)
{
	struct rig r = connected();
	int to_parent[2], to_child[2];
	uint32_t rkey;
	WANT(!pipe2(to_parent, O_CLOEXEC) && !pipe(to_child));
	pid_t child = fork();
	if (child == 0) {
		struct ibv_mr *mr = ibv_reg_mr(r.pd, r.to->addr, SIZE, all_rights);
		WANT(mr && !bind_port() && write(to_parent[1], &mr->rkey, 4) == 4);
		WANT(read(to_child[0], &rkey, 1) == 1 && !memcmp(r.from->addr, r.to->addr, SIZE));
		if (by_exec)
			execl("/bin/sleep", "sleep", "60", NULL);
		raise(SIGKILL);
	}
	WANT(!close(to_parent[1]) && read(to_parent[0], &rkey, 4) == 4);
	WANT(bind_port() && write_all(&r, rkey) == IBV_WC_SUCCESS && write(to_child[1], "", 1) == 1);
	while (bind_port())
		usleep(1000);
	int status;
	if (!by_exec)
		WANT(wait(&status) == child && WIFSIGNALED(status));
	WANT(write_all(&r, rkey) != IBV_WC_SUCCESS && *(char *)r.to->addr == 0);
	if (by_exec)
		WANT(!kill(child, SIGTERM) && wait(&status) == child && WIFSIGNALED(status));
}

static void killed(void) { departure(0); }
static void replaced(void) { departure(1); }

static void bad_addresses(void)
{
	struct rig r = connected(), s = connected();
	char *read_only = map();
	WANT(!mprotect(read_only, SIZE, PROT_READ));
	WANT(!ibv_reg_mr(r.pd, read_only, SIZE, all_rights) && errno == EFAULT);
	WANT(!munmap((char *)r.to->addr + SIZE / 2, 4096) && !munmap((char *)s.from->addr + SIZE / 2, 4096));
	WANT(!ibv_reg_mr(r.pd, r.to->addr, SIZE, 0) && errno == EFAULT);
	WANT(write_all(&r, r.to->rkey) == IBV_WC_REM_OP_ERR);
	WANT(write_all(&s, s.to->rkey) == IBV_WC_LOC_PROT_ERR);
}

enum { RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS, SHARED = MAP_SHARED | MAP_ANONYMOUS, HALF = SIZE / 2 };

static struct ibv_mr *enrol(struct rig *r, void *at)
{
	struct ibv_mr *mr = ibv_reg_mr(r->pd, at, SIZE, all_rights);
	WANT(mr);
	return mr;
}

// Reports whether a request works on the first 8 bytes of a half of a region, which is at the peer or local.
static int reaches(struct rig *r, enum ibv_wr_opcode op, struct ibv_mr *mr, int half, int is_local)
{
	struct ibv_mr *local = is_local ? mr : r->from, *remote = is_local ? r->to : mr;
	struct ibv_sge sge = {(uintptr_t)local->addr + half * HALF, 8, local->lkey};
	struct ibv_send_wr *bad, wr = {.opcode = op, .sg_list = &sge, .num_sge = 1, .wr.rdma = {(uintptr_t)remote->addr + half * HALF, remote->rkey}};
	WANT(!ibv_post_send(r->qp, &wr, &bad));
	enum ibv_wc_status status = next_status(r);
	if (status == IBV_WC_SUCCESS)
		return 1;
	WANT(status == (is_local ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_OP_ERR));
	struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
	WANT(!ibv_modify_qp(r->qp, &reset, IBV_QP_STATE) && !ibv_modify_qp(r->peer, &reset, IBV_QP_STATE));
	to_init(r);
	join_up(r);
	return 0;
}

// Each half of a region either has new pages, which the device must leave alone, or still works.
static void want_halves(int line, struct rig *r, struct ibv_mr *mr, int first, int second)
{
	for (int half = 0; half < 2; half++) {
		int works = half ? second : first;
		char *at = (char *)mr->addr + half * HALF;
		for (int way = 0; way < 4; way++) {
			if (reaches(r, way & 1 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, mr, half, way & 2) != works || !*at != !works) {
				fprintf(stderr, "line %d: half %d is wrong in way %d\n", line, half, way);
				exit(1);
			}
		}
	}
	WANT(!ibv_dereg_mr(mr));
}

#define WANT_HALVES(first, second) want_halves(__LINE__, &r, mr, first, second)

static int refill(char *at, size_t length, int rights) { return mmap(at, length, rights, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) == at; }

static void *unmap_first_half(void *at) { return munmap(at, HALF) ? NULL : at; }

static void unmapped(void)
{
	struct rig r = connected();
	struct ibv_mr *mr;
	char *at;
	pthread_t thread;

	mr = enrol(&r, at = map());
	WANT(!munmap(at, SIZE) && refill(at, SIZE, PROT_READ));
	WANT_HALVES(0, 0);

	mr = enrol(&r, at = map());
	WANT(!pthread_create(&thread, NULL, unmap_first_half, at) && !pthread_join(thread, NULL) && refill(at, HALF, RW));
	WANT_HALVES(0, 1);

	mr = enrol(&r, at = map());
	WANT(mmap(at + HALF, HALF, RW, PRIVATE | MAP_FIXED, -1, 0) == at + HALF);
	struct ibv_mr *again = enrol(&r, at);
	WANT_HALVES(1, 0);
	mr = again;
	WANT_HALVES(1, 1);

	// These calls fail, are another process's, or leave the pages where they are.
	mr = enrol(&r, at = map());
	WANT(munmap(at + 1, SIZE) && munmap(at, -(size_t)SIZE) && madvise(at, SIZE, MADV_REMOVE));
	WANT(mremap(at, HALF, SIZE, 0) == MAP_FAILED && !mprotect(at, SIZE, PROT_READ));
	pid_t child = fork();
	if (child == 0)
		exit(munmap(at, SIZE));
	await_exit(child);
	WANT(reaches(&r, IBV_WR_RDMA_READ, mr, 0, 0) && !mprotect(at, SIZE, RW));
	memset(r.from->addr, 1, SIZE);
	WANT_HALVES(1, 1);

	mr = enrol(&r, at = map());
	WANT(mremap(at, SIZE, HALF, 0) == at && mremap(at, HALF, SIZE, MREMAP_MAYMOVE) == at);
	WANT_HALVES(1, 0);

	mr = enrol(&r, at = map());
	WANT(mremap(at, HALF, 2 * SIZE, MREMAP_MAYMOVE) != MAP_FAILED && refill(at, HALF, RW));
	WANT_HALVES(0, 1);

	mr = enrol(&r, at = map());
	WANT(mremap(at, HALF, HALF, MREMAP_MAYMOVE | MREMAP_FIXED, at + HALF) == at + HALF && refill(at, HALF, RW));
	WANT_HALVES(0, 0);

	mr = enrol(&r, at = map());
	WANT(mremap(at, HALF, HALF, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL) != MAP_FAILED);
	WANT_HALVES(0, 1);

	mr = enrol(&r, at = map());
	WANT(!madvise(at, HALF, MADV_DONTNEED));
	WANT_HALVES(0, 1);

	mr = enrol(&r, at = mmap(NULL, SIZE, RW, SHARED, -1, 0));
	WANT(!madvise(at, SIZE, MADV_DONTNEED) && !madvise(at + HALF, HALF, MADV_REMOVE));
	WANT_HALVES(1, 0);

	int segment = shmget(IPC_PRIVATE, HALF, 0600);
	mr = enrol(&r, at = map());
	WANT(shmat(segment, at, SHM_REMAP) == at && !shmctl(segment, IPC_RMID, NULL));
	WANT_HALVES(0, 1);

	mr = enrol(&r, at);
	WANT(!shmdt(at) && refill(at, HALF, RW));
	WANT_HALVES(0, 1);

	sbrk(-(uintptr_t)sbrk(0) % getpagesize());
	mr = enrol(&r, at = sbrk(SIZE));
	WANT(sbrk(SIZE) == at + SIZE && !brk(at + HALF) && !brk(at + SIZE));
	WANT_HALVES(1, 0);
}

static void late_receive(void)
{
	struct rig r = connected();
	struct ibv_recv_wr wr = {}, *bad;
	WANT(!ibv_modify_qp(r.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
	for (int i = 0; i < 3; i++)
		WANT(!ibv_post_recv(r.qp, &wr, &bad) && next_status(&r) == IBV_WC_WR_FLUSH_ERR);
}

// More events are raised than a pipe holds, and some stay unread when the CQ goes.
static void unread_events(void)
{
	enum { EVENTS = 8500 };
	struct rig r = connected();
	struct ibv_cq *cq;
	void *tag;
	for (int i = 0; i < EVENTS; i++)
		WANT(!ibv_req_notify_cq(r.cq, 0) && !post(&r, IBV_WR_RDMA_WRITE, 1, r.to->rkey) && next_status(&r) == IBV_WC_SUCCESS);
	for (int i = 0; i < EVENTS - 10; i++)
		WANT(!ibv_get_cq_event(r.channel, &cq, &tag) && cq == r.cq);
	ibv_ack_cq_events(r.cq, EVENTS - 10);
	WANT(!ibv_destroy_qp(r.qp) && !ibv_destroy_qp(r.peer) && !ibv_destroy_cq(r.cq));
	WANT(!fcntl(r.channel->fd, F_SETFL, O_NONBLOCK) && ibv_get_cq_event(r.channel, &cq, &tag) && errno == EAGAIN);
}

static void mistakes(void)
{
	struct rig r = in_init(), s = connected();
	WANT(to_rtr(r.qp, r.peer, IBV_QP_MIN_RNR_TIMER) == EINVAL);
	WANT(post(&r, IBV_WR_RDMA_WRITE, 1, r.to->rkey) == EINVAL);
	WANT(ibv_dealloc_pd(r.pd) == EBUSY && ibv_destroy_cq(r.cq) == EBUSY);
	WANT(write_all(&s, r.to->rkey) == IBV_WC_REM_ACCESS_ERR);
}

static void undumpable(void)
{
	WANT(!prctl(PR_SET_DUMPABLE, 0));
	struct ibv_device **devices = ibv_get_device_list(NULL);
	WANT(!devices || !devices[0] || !ibv_open_device(devices[0]));
}

static void untidy_exit(void)
{
	struct rig r = in_init();
	struct ibv_qp_init_attr init = {.send_cq = r.cq, .recv_cq = r.cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	for (int i = 0; i < 2000; i++)
		WANT(ibv_create_qp(r.pd, &init));
}

// A post that was refused takes no room, and neither runs nor is flushed later.
static void early_post(void)
{
	struct rig r = in_init(), s = in_init();
	struct ibv_wc wc;
	WANT(post(&r, IBV_WR_RDMA_WRITE, 3, r.to->rkey) == EINVAL && post(&s, IBV_WR_RDMA_WRITE, 3, s.to->rkey) == EINVAL);
	WANT(!to_rtr(r.qp, r.peer, 0) && !to_rtr(r.peer, r.qp, 0));
	for (int i = 0; i < 20; i++)
		WANT(post(&r, IBV_WR_RDMA_WRITE, 2, r.to->rkey) == EINVAL);
	to_rts(r.qp);
	WANT(!post(&r, IBV_WR_RDMA_WRITE, 1, r.to->rkey) && next_status(&r) == IBV_WC_SUCCESS);
	WANT(!memcmp(r.to->addr, "\1\0\0", 3) && !ibv_poll_cq(r.cq, 1, &wc));
	WANT(!ibv_modify_qp(s.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) && !ibv_poll_cq(s.cq, 1, &wc));
}

static void inline_data(void)
{
	struct rig r = connected();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(r.qp);
	ibv_wr_start(qp);
	qp->wr_flags = 0;
	ibv_wr_rdma_write(qp, r.to->rkey, (uintptr_t)r.to->addr);
	ibv_wr_set_inline_data(qp, "8 bytes!", 8);
	WANT(!ibv_wr_complete(qp) && next_status(&r) == IBV_WC_SUCCESS && !memcmp(r.to->addr, "8 bytes!", 9));
}

// The supervisor cannot see these verbs, so they must fail.
static void stray_descriptor(void)
{
	struct rig r = connected();
	int original = r.context->cmd_fd;
	WANT((r.context->cmd_fd = dup2(original, 100)) == 100 && !ibv_alloc_pd(r.context) && errno == EINVAL);
	r.context->cmd_fd = original;
	WANT(!prctl(PR_SET_DUMPABLE, 0) && ibv_req_notify_cq(r.cq, 0) == EINVAL);
}

static void current_psns(void)
{
	struct rig r = connected();
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	WANT(write_all(&r, r.to->rkey) == IBV_WC_SUCCESS);
	WANT(!ibv_query_qp(r.qp, &attr, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &init) && attr.sq_psn == SIZE / 1024 && attr.rq_psn == 0);
	WANT(!ibv_query_qp(r.peer, &attr, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &init) && attr.sq_psn == 0 && attr.rq_psn == SIZE / 1024);
}

static void on_demand(void)
{
	struct rig r = connected();
	struct ibv_device_attr_ex attr;
	WANT(!ibv_query_device_ex(r.context, NULL, &attr) && attr.odp_caps.general_caps == IBV_ODP_SUPPORT);
	char *at = map();
	WANT(!munmap(at, SIZE));
	struct ibv_mr *mr = ibv_reg_mr(r.pd, at, SIZE, all_rights | IBV_ACCESS_ON_DEMAND);
	WANT(mr && !reaches(&r, IBV_WR_RDMA_READ, mr, 0, 0));
	WANT(refill(at, HALF, PROT_READ) && !reaches(&r, IBV_WR_RDMA_WRITE, mr, 0, 0) && !*at);
	WANT(reaches(&r, IBV_WR_RDMA_WRITE, mr, 0, 1));
	WANT(!munmap(at, HALF) && refill(at, HALF, RW) && reaches(&r, IBV_WR_RDMA_WRITE, mr, 0, 0) && *at == 1);
	WANT(!reaches(&r, IBV_WR_RDMA_WRITE, mr, 1, 0) && !ibv_dereg_mr(mr));
}

// This also runs on rxe.
static void unknown_handle(void)
{
	struct ibv_pd unknown = *in_init().pd;
	unknown.handle = 0x7fffffff;
	WANT(ibv_dealloc_pd(&unknown) == ENOENT);
}

// The status is the specification's. On Linux 6.12 rxe reports a flush.
static void foreign_window(void)
{
	struct rig r = connected();
	struct ibv_mw *mw = ibv_alloc_mw(ibv_alloc_pd(r.context), IBV_MW_TYPE_2);
	struct ibv_mr *mr = ibv_reg_mr(r.pd, map(), SIZE, all_rights | IBV_ACCESS_MW_BIND);
	WANT(mw && mr);
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, ibv_inc_rkey(mw->rkey), {mr, (uintptr_t)mr->addr, 8, IBV_ACCESS_REMOTE_READ}},
	};
	WANT(!ibv_post_send(r.qp, &wr, &bad) && next_status(&r) == IBV_WC_MW_BIND_ERR);
}

static struct rdma_cm_id *new_id(int option)
{
	struct rdma_cm_id *id;
	WANT(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	WANT(option < 0 || !rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, sizeof(int)));
	return id;
}

static int bind_any(struct rdma_cm_id *id, int family, int port)
{
	struct sockaddr_in6 any = {.sin6_family = family, .sin6_port = htons(port)};
	return rdma_bind_addr(id, (struct sockaddr *)&any) ? errno : 0;
}

// This also runs on rxe.
static void ports(void)
{
	struct rdma_cm_id *four = new_id(-1), *six = new_id(RDMA_OPTION_ID_AFONLY);
	WANT(!bind_any(four, AF_INET, 7000) && !rdma_listen(four, 1));
	WANT(bind_any(new_id(-1), AF_INET6, 7000) == EADDRNOTAVAIL);
	WANT(bind_any(new_id(RDMA_OPTION_ID_AFONLY), AF_INET, 7000) == EADDRNOTAVAIL);
	WANT(!bind_any(six, AF_INET6, 7000) && !rdma_listen(six, 1));

	struct rdma_cm_id *first = new_id(RDMA_OPTION_ID_REUSEADDR), *second = new_id(RDMA_OPTION_ID_REUSEADDR);
	WANT(!bind_any(first, AF_INET, 7001) && !bind_any(second, AF_INET, 7001));
	WANT(rdma_listen(first, 1) && errno == EADDRNOTAVAIL);
}

static enum rdma_cm_event_type next_event(struct rdma_cm_id *id)
{
	struct rdma_cm_event *event;
	WANT(!rdma_get_cm_event(id->channel, &event));
	enum rdma_cm_event_type type = event->event;
	WANT(!rdma_ack_cm_event(event));
	return type;
}

// A request goes to the listener of its own family, and the other takes over when that has gone.
static void two_listeners(void)
{
	struct rdma_cm_id *listeners[] = {new_id(-1), new_id(RDMA_OPTION_ID_AFONLY)};
	WANT(!bind_any(listeners[1], AF_INET6, 7000) && !rdma_listen(listeners[1], 2));
	WANT(!bind_any(listeners[0], AF_INET, 7000) && !rdma_listen(listeners[0], 2));
	struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(7000), .sin_addr = {inet_addr(getenv("ROCE_ADDR"))}};
	for (int i = 0; i < 2; i++) {
		struct rdma_cm_id *client = new_id(-1);
		WANT(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&to, 1000) && next_event(client) == RDMA_CM_EVENT_ADDR_RESOLVED);
		WANT(!rdma_resolve_route(client, 1000) && next_event(client) == RDMA_CM_EVENT_ROUTE_RESOLVED);
		WANT(!rdma_connect(client, &(struct rdma_conn_param){.qp_num = 100 + i}));
		WANT(next_event(listeners[i]) == RDMA_CM_EVENT_CONNECT_REQUEST && !rdma_destroy_id(listeners[i]));
	}
}

// rdma-core has these calls from version 45.
#ifdef WITH_FLUSH
static void flush(void)
{
	struct rig r = connected();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(r.qp);
	ibv_wr_start(qp);
	ibv_wr_atomic_write(qp, r.to->rkey, (uintptr_t)r.to->addr + 8, "8 bytes!");
	ibv_wr_flush(qp, r.to->rkey, (uintptr_t)r.to->addr, 16, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	ibv_wr_flush(qp, r.from->rkey, (uintptr_t)r.from->addr, 16, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	WANT(!ibv_wr_complete(qp));
	WANT(next_status(&r) == IBV_WC_SUCCESS && !memcmp((char *)r.to->addr + 8, "8 bytes!", 8));
	WANT(next_status(&r) == IBV_WC_SUCCESS);
	WANT(next_status(&r) == IBV_WC_REM_ACCESS_ERR);
}
#endif

// A server has a connection's ID and CQ on channels of their own, as many as its limit on files allows.
static void many_channels(void)
{
	enum { MANY = 5000 };
	static struct rdma_event_channel *events[MANY];
	static struct ibv_comp_channel *completions[MANY];
	struct rig r = connected();
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < MANY; i++) {
			struct rdma_cm_id *id;
			WANT(round || (events[i] = rdma_create_event_channel()));
			WANT(completions[i] = ibv_create_comp_channel(r.context));
			WANT(!rdma_create_id(events[i], &id, NULL, RDMA_PS_TCP));
		}
		for (int i = 0; i < MANY; i++)
			WANT(!ibv_destroy_comp_channel(completions[i]));
	}
	copy(&r);
}

static void just_copy(void) { plain(NULL); }

static const struct scenario scenarios[] = {
	SCENARIO(just_copy), SCENARIO(threads), SCENARIO(duplicate), SCENARIO(high_descriptor), SCENARIO(signals),
	SCENARIO(shared_handler), SCENARIO(undumpable_signals), SCENARIO(blocked_calls), SCENARIO(ignored_signals),
	SCENARIO(job_control), SCENARIO(debuggers), SCENARIO(interrupted_wait), SCENARIO(killed), SCENARIO(replaced),
	SCENARIO(bad_addresses), SCENARIO(late_receive), SCENARIO(unread_events), SCENARIO(mistakes), SCENARIO(undumpable),
	SCENARIO(untidy_exit), SCENARIO(early_post), SCENARIO(inline_data), SCENARIO(unmapped),
	SCENARIO(stray_descriptor), SCENARIO(current_psns), SCENARIO(whole_transfers), SCENARIO(on_demand),
	SCENARIO(unknown_handle), SCENARIO(foreign_window), SCENARIO(ports), SCENARIO(two_listeners), SCENARIO(many_channels),
#ifdef WITH_FLUSH
	SCENARIO(flush),
#endif
	{0},
};

int main(int argc, char **argv)
{
	WANT(argc == 2);
	return play(scenarios, argv[1]);
}
