// An MPI job that passes messages of growing size around a ring, sums over all
// ranks, and checks every word.
#include <mpi.h>
#include <stdio.h>

enum { MOST = 1 << 18 };
static int out[MOST], in[MOST];

static int word(int rank, int n, int i) { return rank * 1000003 + n + 7 * i; }

int main(int argc, char **argv)
{
	int rank, ranks, wrong = 0;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;

	for (int n = 1; n <= MOST; n *= 8) {
		for (int i = 0; i < n; i++)
			out[i] = word(rank, n, i);
		MPI_Sendrecv(out, n, MPI_INT, next, 0, in, n, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		for (int i = 0; i < n; i++)
			wrong += in[i] != word(previous, n, i);

		MPI_Allreduce(out, in, n, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < n; i++) {
			for (int r = 0; r < ranks; r++)
				in[i] -= word(r, n, i);
			wrong += in[i] != 0;
		}
	}
	printf("rank %d has %s data\n", rank, wrong ? "wrong" : "the right");
	MPI_Finalize();
	return wrong != 0;
}
