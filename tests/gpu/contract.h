/* SPDX-License-Identifier: MIT */
/* What the library relies on in a driver. The real one and the fake must both pass. */
#ifndef GPU_CONTRACT_H
#define GPU_CONTRACT_H

#include "either.h"

#define GRANULE FAKE_CUDA_GRANULE

/* Carries on after a mismatch, so that one run on a GPU shows them all. */
#define expect(value, wanted) \
	expectation_check((long long)(value), (long long)(wanted), #value, __FILE__, __LINE__)
#define expect_ok(call) expect(call, CUDA_SUCCESS)

void expectation_check(long long value, long long wanted, const char *text, const char *file,
		       int line);

/* The fake must have reported @count violations of @kind, and no other, since the last call. */
#define expect_violations(kind, count) violations_check(kind, count, __FILE__, __LINE__)
void violations_check(enum fake_cuda_violation kind, unsigned int count, const char *file,
		      int line);

int contract_begin(void **state);
int contract_end(void **state);
#define CONTRACT(test) cmocka_unit_test_setup_teardown(test, contract_begin, contract_end)

CUevent event_new(void);
CUstream stream_new_blocking(void);
CUmemAllocationProp memory_on(unsigned int location);

void contract_streams_run(void);
void contract_memory_run(void);
void contract_capture_run(void);

#endif
