// This program leaks, and has a handler for which roce exec traces its two threads.
// LeakSanitizer must trace both to report the leak.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static void ignore(int signal) { (void)signal; }

static void *idle(void *unused)
{
	pause();
	return unused;
}

int main(void)
{
	pthread_t thread;
	for (int i = 0; i < 10; i++)
		if (!malloc(100))
			return 1;
	return sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL) || pthread_create(&thread, NULL, idle, NULL);
}
