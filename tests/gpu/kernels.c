// SPDX-License-Identifier: MIT
#include <dlfcn.h>

#include "kernels.h"

#define THREADS 256
#define MAX_GROUPS 1024
#define SAMPLES (1 << 16)

/* Word i of a block holds tag + i, so that pages mapped in the wrong order show too. */
static const char ptx[] =
	".version 6.0\n"
	".target sm_50\n"
	".address_size 64\n"
	".visible .entry visit(.param .u64 base, .param .u32 count, .param .u32 tag,\n"
	"                      .param .u64 errors)\n"
	"{\n"
	"  .reg .pred %over, %writes, %wrong;\n"
	"  .reg .u32 %i, %n, %step, %width, %t, %tag, %want, %have;\n"
	"  .reg .u64 %base, %at, %errors;\n"
	"  ld.param.u64 %base, [base];\n"
	"  ld.param.u32 %n, [count];\n"
	"  ld.param.u32 %tag, [tag];\n"
	"  ld.param.u64 %errors, [errors];\n"
	"  setp.eq.u64 %writes, %errors, 0;\n"
	"  mov.u32 %width, %ntid.x;\n"
	"  mov.u32 %i, %ctaid.x;\n"
	"  mov.u32 %t, %tid.x;\n"
	"  mad.lo.u32 %i, %i, %width, %t;\n"
	"  mov.u32 %step, %nctaid.x;\n"
	"  mul.lo.u32 %step, %step, %width;\n"
	"next:\n"
	"  setp.ge.u32 %over, %i, %n;\n"
	"  @%over ret;\n"
	"  mad.wide.u32 %at, %i, 4, %base;\n"
	"  add.u32 %want, %tag, %i;\n"
	"  add.u32 %i, %i, %step;\n"
	"  @%writes st.global.u32 [%at], %want;\n"
	"  @%writes bra next;\n"
	"  ld.global.u32 %have, [%at];\n"
	"  setp.ne.u32 %wrong, %have, %want;\n"
	"  @%wrong red.global.add.u32 [%errors], 1;\n"
	"  bra next;\n"
	"}\n"
	".visible .entry spin(.param .u64 ns)\n"
	"{\n"
	"  .reg .pred %early;\n"
	"  .reg .u64 %now, %end;\n"
	"  ld.param.u64 %end, [ns];\n"
	"  mov.u64 %now, %globaltimer;\n"
	"  add.u64 %end, %end, %now;\n"
	"again:\n"
	"  mov.u64 %now, %globaltimer;\n"
	"  setp.lt.u64 %early, %now, %end;\n"
	"  @%early bra again;\n"
	"  ret;\n"
	"}\n";

static struct {
	CUresult (*launch)(void *function, unsigned int, unsigned int, unsigned int, unsigned int,
			   unsigned int, unsigned int, unsigned int, CUstream, void **, void **);
	void *visit, *spin;
	CUdeviceptr errors;
} real;

static struct {
	struct sample {
		uint32_t found[3], tag;
	} * samples;
	atomic_uint used, errors;
} fake;

static void module_load(void)
{
	CUresult (*load)(void **, const void *) = dlsym(RTLD_DEFAULT, "cuModuleLoadData");
	CUresult (*find)(void **, void *, const char *) =
		dlsym(RTLD_DEFAULT, "cuModuleGetFunction");
	void *module;

	real.launch = dlsym(RTLD_DEFAULT, "cuLaunchKernel");
	assert_that(load && find && real.launch);
	assert_cuda(load(&module, ptx));
	assert_cuda(find(&real.visit, module, "visit"));
	assert_cuda(find(&real.spin, module, "spin"));
	real.errors = (CUdeviceptr)gpu_buffer(sizeof(uint32_t));
	assert_cuda(cuMemsetD32(real.errors, 0, 1));
	assert_cuda(cuCtxSynchronize());
}

void kernels_load(void)
{
	gpu_use(0);
	if (real.visit || fake.samples)
		return;
	if (ON_FAKE)
		assert_cuda(
			cuMemHostAlloc((void **)&fake.samples, SAMPLES * sizeof(struct sample), 0));
	else
		module_load();
}

static void visit_launch(CUstream stream, const void *ptr, size_t size, uint32_t tag,
			 CUdeviceptr errors)
{
	uint32_t count = size / sizeof(uint32_t);
	void *args[] = { &ptr, &count, &tag, &errors };

	assert_cuda(real.launch(real.visit, MIN(count / THREADS + 1, MAX_GROUPS), 1, 1, THREADS, 1,
				1, 0, stream, args, NULL));
}

/* The first, middle or last word. */
static CUdeviceptr word_sampled(const void *ptr, size_t size, size_t which)
{
	return (CUdeviceptr)((const uint32_t *)ptr + (size / sizeof(uint32_t) - 1) * which / 2);
}

void kernel_fill(CUstream stream, void *ptr, size_t size, uint32_t tag)
{
	if (!ON_FAKE) {
		visit_launch(stream, ptr, size, tag, 0);
		return;
	}
	assert_cuda(fake_cuda_use(stream, ptr, size));
	for (size_t i = 0; i < 3; i++)
		assert_cuda(cuMemsetD32Async(word_sampled(ptr, size, i), tag, 1, stream));
}

void words_fill(void *ptr, size_t size, uint32_t tag)
{
	for (uint32_t i = 0; i < size / sizeof(uint32_t); i++)
		((uint32_t *)ptr)[i] = ON_FAKE ? tag : tag + i;
}

static void sample_judge(void *arg)
{
	const struct sample *sample = arg;

	for (size_t i = 0; i < 3; i++)
		fake.errors += sample->found[i] != sample->tag;
}

void kernel_check(CUstream stream, const void *ptr, size_t size, uint32_t tag)
{
	struct sample *sample;
	unsigned int index;

	if (!ON_FAKE) {
		visit_launch(stream, ptr, size, tag, real.errors);
		return;
	}
	index = fake.used++;
	assert_cmp(index, <, SAMPLES);
	sample = &fake.samples[index];
	sample->tag = tag;
	assert_cuda(fake_cuda_use(stream, ptr, size));
	for (size_t i = 0; i < 3; i++)
		stream_copy(stream, &sample->found[i], (void *)word_sampled(ptr, size, i),
			    sizeof(uint32_t));
	assert_cuda(cuLaunchHostFunc(stream, sample_judge, sample));
}

void kernel_spin(CUstream stream, unsigned int ms)
{
	uint64_t ns = ms * NS_PER_MS;
	void *args[] = { &ns };

	if (ON_FAKE)
		fake_cuda_delay(stream, ms);
	else
		assert_cuda(real.launch(real.spin, 1, 1, 1, 1, 1, 1, 0, stream, args, NULL));
}

unsigned int kernel_errors(void)
{
	uint32_t errors;

	assert_cuda(cuCtxSynchronize());
	if (ON_FAKE)
		return atomic_exchange(&fake.errors, 0);
	assert_cuda(cuMemcpyDtoH(&errors, real.errors, sizeof(errors)));
	assert_cuda(cuMemsetD32(real.errors, 0, 1));
	assert_cuda(cuCtxSynchronize());
	return errors;
}
