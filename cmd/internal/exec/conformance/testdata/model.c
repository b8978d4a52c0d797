// This program posts random lists of requests on several queue pairs of one device, and checks every
// completion and every byte against a model. Usage:
//
//	model FIRST_SEED COUNT [lossy] [signals] [rxe]
//
// lossy    Packets may be lost or repeated, so use only what survives that.
// signals  Run beside a 1 kHz timer whose handler lacks SA_RESTART.
// rxe      Avoid what Linux's rxe or its provider gets wrong.
//
// A seed makes pairs of queue pairs, and plays rounds on them. In a round each queue pair posts one list.
// The model is a copy of all registered memory, on which the requests are carried out as they are drawn.
// That gives the one right result, because each queue pair has a target of its own at the peer, and because
// a request that depends on a READ or an atomic has the fence flag.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

enum {
	ROUNDS = 12, MOST_ENDS = 10, CQS = 3, LONGEST_LIST = 16, SGES = 4, INLINE = 200, GRH = 40, QKEY = 0x1234,
	SHORT = 4500, LONGEST = 140000, // more than a packet, and more than two of roce exec's copies
	TARGET = 160000, SCRATCH = 3 << 20,

	// Memory holds a counter that all share, each queue pair's target, and the local buffers of a round.
	COUNTER = 0, TARGETS = 64, BUFFERS = TARGETS + MOST_ENDS * TARGET, MEMORY = BUFFERS + SCRATCH,
	MOST_REQUESTS = MOST_ENDS * LONGEST_LIST,
};

static bool lossy, on_rxe;
static unsigned long seed;
static int round_number;

#define WANT(x) \
	do { \
		if (!(x)) { \
			fprintf(stderr, "seed %lu, round %d, line %d: not %s (errno %d)\n", seed, round_number, __LINE__, #x, errno); \
			exit(1); \
		} \
	} while (0)

static uint64_t state;

static uint64_t draw(void) // SplitMix64
{
	uint64_t x = state += 0x9e3779b97f4a7c15;
	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

static uint32_t below(uint32_t n) { return draw() % n; }
static bool one_in(uint32_t n) { return below(n) == 0; }

static void fill(char *p, size_t length)
{
	for (size_t i = 0; i < length; i += 8)
		memcpy(p + i, &(uint64_t){draw()}, length - i < 8 ? length - i : 8);
}

// A buffer is a scatter/gather list.
struct buffer {
	struct ibv_sge sge[SGES];
	int count;
	uint32_t length;
};

struct request {
	struct ibv_send_wr wr;
	struct buffer buffer;
	char inline_data[INLINE];
	char *payload; // of a SEND or WRITE
	uint32_t at;   // the offset in the target
	bool counts;   // it adds to the shared counter
	enum ibv_wc_status status;
};

struct receive {
	struct buffer buffer;
	struct end *end; // or NULL in the SRQ
	bool is_posted;
};

// An end is a queue pair, with what it does in this round.
struct end {
	struct ibv_qp *qp;
	struct end *peer;
	struct ibv_mr *target; // which only this end's requests use
	uint32_t mtu;
	bool signals_all;

	// The peer binds this window to the target.
	struct ibv_mw *window;
	uint32_t window_key;
	enum { UNBOUND, BOUND, IN_USE, CHANGING } window_is;

	struct request list[LONGEST_LIST];
	int length, fenced;       // the requests before fenced have ended when the next one starts
	int completed, delivered; // how far the list has come at the two ends
	int last_receive;
};

static struct ibv_context *context;
static union ibv_gid gid;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cqs[CQS];
static struct ibv_srq *srq;
static struct ibv_ah *ah;
static struct ibv_mr *regions[2], *counter; // both regions cover all local buffers
static struct end ends[MOST_ENDS];
static int end_count;

static char *memory, *model;
static size_t used; // the offset up to which this round has taken buffers
static struct receive receives[MOST_REQUESTS];
static int receive_count, outstanding;
static uint64_t first_count;
static bool counted[MOST_REQUESTS];

static char *in_model(uint64_t address) { return model + (address - (uintptr_t)memory); }
static uint64_t *word(char *p) { return (uint64_t *)p; }

static bool is_atomic(enum ibv_wr_opcode op) { return op == IBV_WR_ATOMIC_FETCH_AND_ADD || op == IBV_WR_ATOMIC_CMP_AND_SWP; }
static bool fetches(enum ibv_wr_opcode op) { return op == IBV_WR_RDMA_READ || is_atomic(op); }
static bool is_send(enum ibv_wr_opcode op) { return op == IBV_WR_SEND || op == IBV_WR_SEND_WITH_IMM || op == IBV_WR_SEND_WITH_INV; }
static bool has_imm(enum ibv_wr_opcode op) { return op == IBV_WR_SEND_WITH_IMM || op == IBV_WR_RDMA_WRITE_WITH_IMM; }
static bool takes_receive(enum ibv_wr_opcode op) { return is_send(op) || has_imm(op); }

static struct buffer new_buffer(uint32_t length, int most_sges)
{
	struct buffer b = {.length = length};
	while (length > 0) {
		uint32_t part = b.count == most_sges - 1 || one_in(2) ? length : 1 + below(length);
		used += below(16);
		b.sge[b.count++] = (struct ibv_sge){(uintptr_t)memory + used, part, regions[below(2)]->lkey};
		used += part;
		length -= part;
	}
	WANT(used <= MEMORY);
	return b;
}

static void gather(char *to, const struct buffer *b)
{
	for (int i = 0; i < b->count; to += b->sge[i++].length)
		memcpy(to, in_model(b->sge[i].addr), b->sge[i].length);
}

static void scatter(const struct buffer *b, uint32_t skip, const char *from, uint32_t length)
{
	for (int i = 0; i < b->count; i++) {
		uint32_t start = skip < b->sge[i].length ? skip : b->sge[i].length, room = b->sge[i].length - start;
		uint32_t n = length < room ? length : room;
		memcpy(in_model(b->sge[i].addr) + start, from, n);
		skip -= start, from += n, length -= n;
	}
}

// Takes a buffer's first bytes into the model as they are, where more than one result is right.
static void adopt(const struct buffer *b, uint32_t length)
{
	char bytes[GRH];
	for (uint32_t i = 0, n = 0; n < length; i++)
		for (uint32_t j = 0; j < b->sge[i].length && n < length; j++)
			bytes[n++] = ((char *)b->sge[i].addr)[j];
	scatter(b, 0, bytes, length);
}

static bool matches(const struct buffer *b)
{
	for (int i = 0; i < b->count; i++)
		if (memcmp((char *)b->sge[i].addr, in_model(b->sge[i].addr), b->sge[i].length))
			return false;
	return true;
}

// Drawing requests

// An unreliable burst must fit the receiver's socket, and the buffers of all lists must fit the memory.
static uint32_t longest(struct end *e, enum ibv_wr_opcode op)
{
	if (e->qp->qp_type == IBV_QPT_UD)
		return e->mtu;
	return e->qp->qp_type == IBV_QPT_UC || used > BUFFERS + SCRATCH / 3 || (is_send(op) && e->peer->qp->srq) ? SHORT : LONGEST;
}

static uint32_t draw_length(struct end *e, enum ibv_wr_opcode op)
{
	uint32_t bounds[] = {0, 8, 64, INLINE, 3 * e->mtu, LONGEST}, most = longest(e, op);
	uint32_t length = one_in(7) ? e->mtu - 1 + below(3) : below(bounds[below(6)] + 1);
	return length < most ? length : most;
}

static enum ibv_wr_opcode draw_opcode(struct end *e, bool is_last)
{
	static const enum ibv_wr_opcode all[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
	};
	if (e->qp->qp_type == IBV_QPT_UD)
		return all[below(2)];
	if (e->qp->qp_type == IBV_QPT_UC) // only a receive shows that the list has arrived
		return all[below(is_last ? 3 : 5)];
	if (e->window_is == IN_USE && one_in(10))
		return IBV_WR_SEND_WITH_INV;
	if (e->peer->window_is == UNBOUND && one_in(10))
		return IBV_WR_BIND_MW;
	if (e->peer->window_is == BOUND && one_in(10))
		return IBV_WR_LOCAL_INV;
	return all[below(9)];
}

static void fence(struct end *e, struct request *r)
{
	r->wr.send_flags |= IBV_SEND_FENCE;
	e->fenced = r - e->list;
}

// Chooses the remote range of a request, mostly where others of the list are.
static char *aim(struct end *e, struct request *r, uint32_t length)
{
	enum ibv_wr_opcode op = r->wr.opcode;
	r->at = below(one_in(3) ? TARGET - length : 64) & (is_atomic(op) ? ~7u : ~0u);
	for (struct request *read = e->list + e->fenced; read < r && op != IBV_WR_RDMA_READ; read++)
		if (read->wr.opcode == IBV_WR_RDMA_READ && read->at < r->at + length && r->at < read->at + read->buffer.length)
			fence(e, r);
	uint64_t address = (uintptr_t)e->target->addr + r->at;
	uint32_t key = e->window_is == IN_USE && one_in(2) ? e->window_key : e->target->rkey;
	if (is_atomic(op))
		r->wr.wr.atomic.remote_addr = address, r->wr.wr.atomic.rkey = key;
	else
		r->wr.wr.rdma.remote_addr = address, r->wr.wr.rdma.rkey = key;
	return in_model(address);
}

// Gives a SEND or WRITE its data: new bytes, inline or not, or what an earlier request fetches.
static void draw_source(struct end *e, struct request *r)
{
	struct request *earlier = e->list + below(r - e->list + 1);
	uint32_t length = draw_length(e, r->wr.opcode);
	if (earlier < r && fetches(earlier->wr.opcode) && !earlier->counts && earlier->buffer.length <= longest(e, r->wr.opcode)) {
		r->buffer = earlier->buffer;
		if (earlier >= e->list + e->fenced)
			fence(e, r);
	} else if (length <= INLINE && one_in(2)) {
		r->wr.send_flags |= IBV_SEND_INLINE;
		r->buffer = (struct buffer){{{(uintptr_t)r->inline_data, length, 0}}, 1, length};
	} else {
		r->buffer = new_buffer(length, SGES);
		for (struct ibv_sge *s = r->buffer.sge; s < r->buffer.sge + r->buffer.count; s++) {
			fill(in_model(s->addr), s->length);
			memcpy((char *)s->addr, in_model(s->addr), s->length);
		}
	}
	WANT(r->payload = malloc(r->buffer.length + 1));
	if (r->wr.send_flags & IBV_SEND_INLINE) {
		fill(r->payload, length);
		memcpy(r->inline_data, r->payload, length);
	} else {
		gather(r->payload, &r->buffer);
	}
}

static void draw_atomic(struct end *e, struct request *r)
{
	r->buffer = new_buffer(8, 1);
	if (r->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD && one_in(2)) {
		r->counts = true;
		r->wr.wr.atomic.remote_addr = (uintptr_t)counter->addr, r->wr.wr.atomic.rkey = counter->rkey;
		*word(model + COUNTER) += r->wr.wr.atomic.compare_add = 1;
		return;
	}
	uint64_t *target = word(aim(e, r, 8));
	scatter(&r->buffer, 0, (char *)target, 8);
	r->wr.wr.atomic.compare_add = one_in(2) ? *target : draw();
	if (r->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		*target += r->wr.wr.atomic.compare_add;
	else if (r->wr.wr.atomic.swap = draw(), *target == r->wr.wr.atomic.compare_add)
		*target = r->wr.wr.atomic.swap;
}

static void add_receive(struct end *e, uint32_t length)
{
	length = e->qp->srq ? SHORT : length + (one_in(2) ? 0 : below(100)); // any message may find any receive of the SRQ
	receives[receive_count++] = (struct receive){.end = e->qp->srq ? NULL : e, .buffer = new_buffer(length, SGES)};
	outstanding++;
}

static void draw_request(struct end *e, struct request *r, bool is_last)
{
	struct ibv_send_wr *wr = &r->wr;
	struct end *peer = e->peer;
	if (e->qp->qp_type == IBV_QPT_RC && one_in(20))
		fence(e, r);
	switch (wr->opcode = draw_opcode(e, is_last)) {
	case IBV_WR_RDMA_READ:
		r->buffer = new_buffer(draw_length(e, wr->opcode), SGES);
		scatter(&r->buffer, 0, aim(e, r, r->buffer.length), r->buffer.length);
		break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		draw_atomic(e, r);
		break;
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		draw_source(e, r);
		memcpy(aim(e, r, r->buffer.length), r->payload, r->buffer.length);
		break;
	case IBV_WR_BIND_MW:
		peer->window->rkey = peer->window_key; // the library leaves that to the program
		wr->bind_mw.mw = peer->window, wr->bind_mw.rkey = peer->window_key = ibv_inc_rkey(peer->window_key);
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){
			peer->target, (uintptr_t)peer->target->addr, TARGET, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
		};
		peer->window_is = CHANGING;
		break;
	case IBV_WR_LOCAL_INV:
		wr->invalidate_rkey = peer->window_key;
		peer->window_is = CHANGING;
		break;
	case IBV_WR_SEND_WITH_INV:
		fence(e, r); // a READ that is asked for again needs the window
		wr->invalidate_rkey = e->window_key;
		e->window_is = CHANGING;
		// fall through
	default:
		draw_source(e, r);
	}
	if (has_imm(wr->opcode))
		wr->imm_data = draw();
	if (e->qp->qp_type == IBV_QPT_UD)
		wr->wr.ud.ah = ah, wr->wr.ud.remote_qpn = peer->qp->qp_num, wr->wr.ud.remote_qkey = QKEY;
	if (takes_receive(wr->opcode))
		add_receive(peer, (e->qp->qp_type == IBV_QPT_UD ? GRH : 0) + (is_send(wr->opcode) ? r->buffer.length : 0));
}

// The first request of this list has a wrong key. The rest must be flushed, and have no effect.
static void draw_failure(struct end *e, struct request *r)
{
	r->wr.opcode = IBV_WR_RDMA_WRITE;
	r->wr.wr.rdma.remote_addr = (uintptr_t)e->target->addr, r->wr.wr.rdma.rkey = e->target->rkey;
	r->buffer = new_buffer(1 + below(2000), 1);
	if (r > e->list)
		r->status = IBV_WC_WR_FLUSH_ERR;
	else if (lossy || (!on_rxe && one_in(2))) // a lost NAK is not sent again, and rxe reports a local error as a flush
		r->status = IBV_WC_LOC_PROT_ERR, r->buffer.sge[0].lkey = counter->lkey;
	else
		r->status = IBV_WC_REM_ACCESS_ERR, r->wr.wr.rdma.rkey = counter->rkey;
}

static bool is_reported(struct end *e, struct request *r) { return e->signals_all || r->wr.send_flags & IBV_SEND_SIGNALED || r->status; }

static void draw_list(struct end *e, int length, bool fails)
{
	e->length = length, e->fenced = e->completed = e->delivered = 0, e->last_receive = -1;
	for (int i = 0; i < length; i++) {
		struct request *r = &e->list[i];
		*r = (struct request){.wr = {.wr_id = draw(), .send_flags = i == length - 1 || one_in(2) ? IBV_SEND_SIGNALED : 0}};
		if (fails)
			draw_failure(e, r);
		else
			draw_request(e, r, i == length - 1);
		r->wr.sg_list = r->buffer.sge, r->wr.num_sge = r->buffer.count;
		outstanding += is_reported(e, r);
	}
}

// Posting

static void build(struct ibv_qp_ex *qp, struct request *r)
{
	struct ibv_send_wr *wr = &r->wr;
	// The inline setter needs no flag, except on rxe.
	qp->wr_id = wr->wr_id, qp->wr_flags = wr->send_flags & (one_in(2) || on_rxe ? ~0u : ~(unsigned)IBV_SEND_INLINE);
	switch (wr->opcode) {
	case IBV_WR_SEND: ibv_wr_send(qp); break;
	case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(qp, wr->imm_data); break;
	case IBV_WR_SEND_WITH_INV: ibv_wr_send_inv(qp, wr->invalidate_rkey); break;
	case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr); break;
	case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data); break;
	case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr); break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		break;
	case IBV_WR_BIND_MW: ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info); return;
	default: ibv_wr_local_inv(qp, wr->invalidate_rkey); return;
	}
	if (qp->qp_base.qp_type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(qp, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
	if (wr->send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(qp, r->inline_data, r->buffer.length);
	else if (wr->num_sge == 1)
		ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
	else
		ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

// Posts a list in one piece or several, each with the old call or the new ones.
static void post_list(struct end *e)
{
	for (struct request *first = e->list, *end; first < e->list + e->length; first = end) {
		int left = e->list + e->length - first;
		bool builds = one_in(2);
		end = first + (one_in(2) ? left : 1 + (int)below(left));
		for (struct request *r = first; r < end; r++) {
			r->wr.next = r + 1 < end ? &r[1].wr : NULL;
			builds &= !on_rxe || r->wr.num_sge < 2; // rdma-core 44 gives rxe a wrong length for such a list
		}
		if (builds) {
			struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
			ibv_wr_start(qp);
			for (struct request *r = first; r < end; r++)
				build(qp, r);
			WANT(!ibv_wr_complete(qp));
		} else {
			WANT(!ibv_post_send(e->qp, &first->wr, &(struct ibv_send_wr *){NULL}));
		}
		for (struct request *r = first; r < end; r++)
			memset(r->inline_data, 0, INLINE);
	}
}

// Posts an end's receives, or those of the SRQ.
static void post_receives(struct end *e)
{
	for (struct receive *r = receives; r < receives + receive_count; r++) {
		if (r->end != e || r->is_posted)
			continue;
		struct ibv_recv_wr *bad, wr = {.wr_id = r - receives, .sg_list = r->buffer.sge, .num_sge = r->buffer.count};
		WANT(!(e ? ibv_post_recv(e->qp, &wr, &bad) : ibv_post_srq_recv(srq, &wr, &bad)));
		r->is_posted = true;
	}
}

// Checking

static void check_send(struct end *e, struct ibv_wc *wc)
{
	static const enum ibv_wc_opcode reported[] = {
		[IBV_WR_SEND] = IBV_WC_SEND, [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND, [IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
		[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE, [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE, [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD, [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
		[IBV_WR_BIND_MW] = IBV_WC_BIND_MW, [IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
	};
	struct request *r;
	do { // a completion also vouches for the unsignalled requests before it
		WANT(e->completed < e->length);
		r = &e->list[e->completed++];
		if (is_reported(e, r) && wc->status != r->status)
			fprintf(stderr, "request %d, with opcode %d: %s\n", e->completed - 1, r->wr.opcode, ibv_wc_status_str(wc->status));
		WANT(!is_reported(e, r) || (wc->wr_id == r->wr.wr_id && wc->status == r->status));
		if (r->counts && !wc->status) {
			uint64_t place = *word((char *)r->buffer.sge[0].addr) - first_count;
			WANT(place < *word(model + COUNTER) - first_count && !counted[place]);
			counted[place] = true;
			adopt(&r->buffer, 8);
		}
		WANT(wc->status || !fetches(r->wr.opcode) || matches(&r->buffer));
	} while (!is_reported(e, r));
	WANT(r->status || wc->opcode == reported[r->wr.opcode]);
	WANT(!fetches(r->wr.opcode) || wc->byte_len == r->buffer.length);
}

static void check_receive(struct end *e, struct ibv_wc *wc)
{
	struct end *sender = e->peer;
	struct request *r;
	do {
		WANT(sender->delivered < sender->length);
		r = &sender->list[sender->delivered++];
	} while (!takes_receive(r->wr.opcode));
	enum ibv_wr_opcode op = r->wr.opcode;
	uint32_t header = e->qp->qp_type == IBV_QPT_UD ? GRH : 0;
	WANT(wc->opcode == (is_send(op) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM) && wc->byte_len == header + r->buffer.length);
	WANT(!(wc->wc_flags & IBV_WC_WITH_IMM) == !has_imm(op) && (!has_imm(op) || wc->imm_data == r->wr.imm_data));
	// rxe hands over the kernel's own flag, whose number means something else to libibverbs.
	WANT(!(wc->wc_flags & (on_rxe ? IBV_WC_IP_CSUM_OK : IBV_WC_WITH_INV)) == (op != IBV_WR_SEND_WITH_INV));
	WANT(op != IBV_WR_SEND_WITH_INV || wc->invalidated_rkey == r->wr.invalidate_rkey);
	WANT(!header || (wc->wc_flags & IBV_WC_GRH && wc->src_qp == sender->qp->qp_num));

	WANT(wc->wr_id < (uint64_t)receive_count && (int)wc->wr_id > e->last_receive);
	struct receive *taken = &receives[e->last_receive = wc->wr_id];
	WANT(taken->is_posted && taken->end == (e->qp->srq ? NULL : e));
	taken->is_posted = false;
	adopt(&taken->buffer, header);
	if (is_send(op))
		scatter(&taken->buffer, header, r->payload, r->buffer.length);
	WANT(matches(&taken->buffer));
}

static void drain(void)
{
	struct ibv_wc wc;
	for (int i = 0; i < CQS; i++) {
		for (int n; (n = ibv_poll_cq(cqs[i], 1, &wc)); outstanding--) {
			struct end *e = ends;
			while (e < ends + end_count && e->qp->qp_num != wc.qp_num)
				e++;
			WANT(n == 1 && e < ends + end_count);
			bool is_receive = wc.status == IBV_WC_SUCCESS && wc.opcode & IBV_WC_RECV;
			WANT(cqs[i] == (is_receive ? e->qp->recv_cq : e->qp->send_cq));
			(is_receive ? check_receive : check_send)(e, &wc);
		}
	}
}

static void await_all(void)
{
	for (drain(); outstanding > 0; drain()) {
		struct ibv_cq *cq;
		void *unused;
		while (ibv_get_cq_event(channel, &cq, &unused))
			WANT(errno == EINTR); // this is a read that blocks
		ibv_ack_cq_events(cq, 1);
		WANT(!ibv_req_notify_cq(cq, 0));
	}
}

// Setting up

static struct ibv_ah_attr self(void) { return (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.dgid = gid, .sgid_index = 1, .hop_limit = 64}}; }

static void move(struct end *e, struct ibv_qp_attr attr, int mask) { WANT(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | mask)); }

static void connect_pair(struct end *pair)
{
	enum ibv_qp_type type = pair->qp->qp_type;
	int ud = type == IBV_QPT_UD ? ~0 : 0, rc = type == IBV_QPT_RC ? ~0 : 0;
	uint32_t psn[2];
	enum ibv_mtu mtu = IBV_MTU_256 + below(5);
	uint8_t depth = 1 << below(5);
	for (int i = 0; i < 2; i++)
		psn[i] = one_in(2) ? below(1 << 24) : (1 << 24) - 1 - below(300);
	for (int i = 0; i < 2; i++) {
		struct end *e = &pair[i];
		int rights = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
		e->mtu = 128 << mtu;
		move(e, (struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .qp_access_flags = rights},
		     IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
		move(e, (struct ibv_qp_attr){
			.qp_state = IBV_QPS_RTR, .ah_attr = self(), .path_mtu = mtu, .dest_qp_num = e->peer->qp->qp_num, .rq_psn = psn[!i],
			.max_dest_rd_atomic = depth, .min_rnr_timer = 12,
		}, (~ud & (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)) | (rc & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
		move(e, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS, .sq_psn = psn[i], .timeout = 17, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = depth},
		     IBV_QP_SQ_PSN | (rc & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)));
	}
}

static struct ibv_mr *enrol(size_t offset, size_t length, int rights)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory + offset, length, IBV_ACCESS_LOCAL_WRITE | rights);
	WANT(mr);
	return mr;
}

static void open_pair(struct end *pair)
{
	enum ibv_qp_type type = lossy || pair == ends || one_in(2) ? IBV_QPT_RC : one_in(2) ? IBV_QPT_UC : IBV_QPT_UD;
	uint64_t ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
	if (type != IBV_QPT_UD)
		ops |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (type == IBV_QPT_RC)
		ops |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
		       IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
	for (int i = 0; i < 2; i++) {
		struct end *e = &pair[i];
		*e = (struct end){.peer = &pair[!i], .signals_all = one_in(4)};
		struct ibv_qp_init_attr_ex init = {
			.cap = {LONGEST_LIST, LONGEST_LIST, SGES, SGES, INLINE}, .qp_type = type, .sq_sig_all = e->signals_all, .pd = pd,
			.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = ops,
		};
		init.send_cq = cqs[below(CQS)], init.recv_cq = cqs[below(CQS)], init.srq = type == IBV_QPT_RC && one_in(4) ? srq : NULL;
		WANT((e->qp = ibv_create_qp_ex(context, &init)) && (e->window = ibv_alloc_mw(pd, IBV_MW_TYPE_2)));
		e->window_key = e->window->rkey;
		e->target = enrol(TARGETS + (e - ends) * TARGET, TARGET, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND);
	}
	connect_pair(pair);
}

static void close_pair(struct end *pair)
{
	for (struct end *e = pair; e < pair + 2; e++)
		WANT(!ibv_dealloc_mw(e->window));
	for (struct end *e = pair; e < pair + 2; e++)
		WANT(!ibv_destroy_qp(e->qp) && !ibv_dereg_mr(e->target));
}

// Playing

static void play_round(void)
{
	struct end *failing = one_in(6) ? &ends[below(end_count)] : NULL;
	if (failing && failing->qp->qp_type != IBV_QPT_RC)
		failing = NULL;
	used = BUFFERS, receive_count = 0, first_count = *word(model + COUNTER);
	memset(counted, 0, sizeof counted);
	bool was_bound[MOST_ENDS];
	for (struct end *e = ends; e < ends + end_count; e++)
		if ((was_bound[e - ends] = e->window_is == BOUND) && !one_in(4))
			e->window_is = IN_USE;
	for (struct end *e = ends; e < ends + end_count; e++)
		draw_list(e, failing == e->peer ? 0 : below(LONGEST_LIST + 1), failing == e);

	// A reliable sender waits for a receive, so those may come late. But when rxe repeats a list after an RNR
	// NAK, it hangs on READs and atomics, and fails on windows.
	if (on_rxe || one_in(2))
		post_receives(NULL);
	for (struct end *e = ends; e < ends + end_count; e++)
		if (e->qp->qp_type != IBV_QPT_RC || on_rxe || !one_in(4))
			post_receives(e);
	for (struct end *e = ends; e < ends + end_count; e++)
		post_list(e);
	post_receives(NULL);
	for (struct end *e = ends; e < ends + end_count; e++)
		post_receives(e);
	await_all();

	if (memcmp(memory, model, MEMORY)) {
		size_t at = 0;
		while (memory[at] == model[at])
			at++;
		fprintf(stderr, "byte %zu is %#x, and %#x in the model\n", at, memory[at] & 0xff, model[at] & 0xff);
		WANT(!"the same memory");
	}
	for (struct end *e = ends; e < ends + end_count; e++) {
		e->window_is = (e->window_is == CHANGING) != was_bound[e - ends] ? BOUND : UNBOUND;
		for (int i = 0; i < e->length; i++)
			free(e->list[i].payload);
	}
	if (failing) {
		struct end *pair = failing < failing->peer ? failing : failing->peer;
		close_pair(pair);
		open_pair(pair);
	}
}

static void play_seed(void)
{
	state = seed, round_number = 0;
	fill(model, MEMORY);
	memcpy(memory, model, MEMORY);
	struct ibv_ah_attr to_self = self();
	WANT((pd = ibv_alloc_pd(context)) && (ah = ibv_create_ah(pd, &to_self)));
	WANT(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {MOST_REQUESTS, SGES, 0}}));
	for (int i = 0; i < CQS; i++)
		WANT((cqs[i] = ibv_create_cq(context, 2 * MOST_REQUESTS, NULL, channel, 0)) && !ibv_req_notify_cq(cqs[i], 0));
	counter = enrol(COUNTER, 8, IBV_ACCESS_REMOTE_ATOMIC);
	regions[0] = enrol(BUFFERS, SCRATCH, 0), regions[1] = enrol(BUFFERS - 3, SCRATCH + 3, 0);
	end_count = 2 * (2 + below(MOST_ENDS / 2 - 1));
	for (int i = 0; i < end_count; i += 2)
		open_pair(&ends[i]);

	for (; round_number < ROUNDS; round_number++)
		play_round();

	drain(); // any further completion is one too many
	for (int i = 0; i < end_count; i += 2)
		close_pair(&ends[i]);
	for (int i = 0; i < CQS; i++)
		WANT(!ibv_destroy_cq(cqs[i]));
	WANT(!ibv_dereg_mr(counter) && !ibv_dereg_mr(regions[0]) && !ibv_dereg_mr(regions[1]));
	WANT(!ibv_destroy_srq(srq) && !ibv_destroy_ah(ah) && !ibv_dealloc_pd(pd) && !memcmp(memory, model, MEMORY));
}

static void ignore(int signal) { (void)signal; }

int main(int argc, char **argv)
{
	WANT(argc >= 3);
	for (char **option = argv + 3; *option; option++) {
		if (!strcmp(*option, "lossy")) {
			lossy = true;
		} else if (!strcmp(*option, "rxe")) {
			on_rxe = true;
		} else {
			WANT(!strcmp(*option, "signals") && !sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
			WANT(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
		}
	}
	struct ibv_device **devices = ibv_get_device_list(NULL);
	WANT(devices && devices[0] && (context = ibv_open_device(devices[0])) && !ibv_query_gid(context, 1, 1, &gid));
	WANT((channel = ibv_create_comp_channel(context)) && (memory = malloc(MEMORY)) && (model = malloc(MEMORY)));
	unsigned long first = strtoul(argv[1], NULL, 10), count = strtoul(argv[2], NULL, 10);
	for (seed = first; seed < first + count; seed++) {
		printf("seed %lu\n", seed); // in case it hangs
		fflush(stdout);
		play_seed();
	}
	printf("%lu seeds agree with the model\n", count);
	return 0;
}
