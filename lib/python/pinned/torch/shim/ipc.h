/* SPDX-License-Identifier: MIT */
/*
 * CUDA tensors between processes.
 *
 * CUDA's IPC handles cover only memory from cuMemAlloc, while a pool's memory is
 * mapped in pieces, each of which travels as a file descriptor. PyTorch's handle
 * is a string, so ours names a socket where the receiver asks for the pieces.
 * Unlike pidfd_getfd(), that needs no right to trace the sender.
 */
#ifndef PINNED_SHIM_IPC_H
#define PINNED_SHIM_IPC_H

#include <signal.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <thread>

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include "driver.h"
#include "stock.h"

namespace pinned_shim::ipc
{

/*
 * Our handles start with this tag, which _ipc.py also knows. PyTorch reads the first byte as a
 * version, and so refuses them rather than misreading them.
 */
constexpr std::string_view TAG = "\x7fpinned1";
constexpr timeval ANSWER_TIME = { 60, 0 };

struct Request {
	uint64_t secret[2];
	uint64_t address; /* of a piece, in the sender */
};

/* A handle is the tag, then this struct, and then the size of each piece. */
struct Handle {
	Request first;
	uint64_t name_size;
	sockaddr_un name;
};

inline int system_check(long result, const char *what)
{
	TORCH_CHECK(result >= 0, "libpinned: cannot ", what, ": ", strerror(errno));
	return int(result);
}

/* A datagram socket with an abstract name of the kernel's choice. */
inline int socket_open()
{
	int fd = system_check(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket");
	sockaddr_un unnamed = { AF_UNIX, {} };

	if (bind(fd, reinterpret_cast<sockaddr *>(&unnamed), sizeof(sa_family_t))) {
		close(fd);
		system_check(-1, "name a socket");
	}
	return fd;
}

/* The driver's result of exporting a piece, with room for the descriptor. */
struct Answer {
	CUresult result = CUDA_ERROR_INVALID_VALUE;
	iovec body = { &result, sizeof(result) };
	alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
	msghdr message = { nullptr, 0, &body, 1, control, sizeof(control), 0 };
};

/* Made when the process first sends a tensor, and never destroyed. */
class Sender
{
      public:
	Sender()
	{
		socklen_t size = sizeof(own.name);
		sigset_t all, before;

		system_check(getrandom(own.first.secret, sizeof(own.first.secret), 0),
			     "get random bytes");
		fd = socket_open();
		getsockname(fd, reinterpret_cast<sockaddr *>(&own.name), &size);
		own.name_size = size;

		/* The program's signals are not for this thread. */
		sigfillset(&all);
		pthread_sigmask(SIG_SETMASK, &all, &before);
		auto restore = c10::make_scope_exit(
			[&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });

		std::thread([this] { serve(); }).detach();
	}

	/* Blocks that lie in the same pieces get the same handle, and so share one mapping. */
	cca::ShareableHandle share(int device, void *ptr, size_t size)
	{
		std::lock_guard guard(mutex);
		Handle handle = own;
		std::string sizes;
		CUdeviceptr start;
		size_t length;

		for (auto at = CUdeviceptr(ptr); at < CUdeviceptr(ptr) + size;
		     at = start + length) {
			DRIVER_CHECK(cuMemGetAddressRange, &start, &length, at);
			if (sizes.empty())
				handle.first.address = start;
			sizes.append(reinterpret_cast<char *>(&length), sizeof(length));
			shared[start] = device;
		}
		return { ptrdiff_t(CUdeviceptr(ptr) - handle.first.address),
			 std::string(TAG).append(reinterpret_cast<char *>(&handle),
						 sizeof(handle)) +
				 sizes };
	}

      private:
	CUresult piece_export(uint64_t address, int *exported)
	{
		std::unique_lock guard(mutex);
		auto found = shared.find(address);
		CUmemGenericAllocationHandle piece;

		if (found == shared.end() || cudaSetDevice(found->second))
			return CUDA_ERROR_INVALID_VALUE;
		guard.unlock();

		CUresult result = retain(&piece, reinterpret_cast<void *>(address));

		if (result)
			return result;
		result = export_to(exported, piece, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
		release(piece);
		return result;
	}

	void answer(const Request &request, sockaddr_un &asker, socklen_t asker_size)
	{
		Answer answer;
		cmsghdr *rights = CMSG_FIRSTHDR(&answer.message);
		int exported = -1;

		answer.result = piece_export(request.address, &exported);
		answer.message.msg_name = &asker;
		answer.message.msg_namelen = asker_size;
		rights->cmsg_len = CMSG_LEN(sizeof(exported));
		rights->cmsg_level = SOL_SOCKET;
		rights->cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(rights), &exported, sizeof(exported));
		if (answer.result)
			answer.message.msg_controllen = 0;
		sendmsg(fd, &answer.message, MSG_DONTWAIT | MSG_NOSIGNAL);
		if (!answer.result)
			close(exported);
	}

	/* Any process can reach an abstract socket, so a request must quote a handle's secret. */
	void serve()
	{
		cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;

		cudaThreadExchangeStreamCaptureMode(&mode); /* so as not to break a capture */
		for (;;) {
			Request request;
			sockaddr_un asker;
			socklen_t size = sizeof(asker);
			ssize_t got = recvfrom(fd, &request, sizeof(request), 0,
					       reinterpret_cast<sockaddr *>(&asker), &size);

			if (got < 0 && errno != EINTR)
				return;
			if (got == sizeof(request) && !((request.secret[0] ^ own.first.secret[0]) |
							(request.secret[1] ^ own.first.secret[1])))
				answer(request, asker, size);
		}
	}

	/* Found beforehand, since the thread has nobody to report an error to. */
	decltype(&cuMemRetainAllocationHandle) retain = DRIVER(cuMemRetainAllocationHandle);
	decltype(&cuMemExportToShareableHandle) export_to = DRIVER(cuMemExportToShareableHandle);
	decltype(&cuMemRelease) release = DRIVER(cuMemRelease);

	int fd;
	Handle own{};
	std::mutex mutex;
	std::map<uint64_t, int> shared; /* the pieces that handles have named, with their devices */
};

/* The handle for a live block of a pool. */
inline cca::ShareableHandle share(int device, void *ptr, size_t size)
{
	c10::cuda::CUDAGuard guard{ DeviceIndex(device) };

	/* The driver's calls need the device's context, which only a runtime call binds. */
	C10_CUDA_CHECK(cudaSetDevice(device));
	if (is_mapped_in_pieces(ptr)) {
		static Sender *sender = new Sender;

		return sender->share(device, ptr, size);
	}

	/* Any receiver reads PyTorch's own form: version 1, and 'c' for cudaMalloc. */
	cudaIpcMemHandle_t handle;
	CUdeviceptr start;

	DRIVER_CHECK(cuMemGetAddressRange, &start, nullptr, CUdeviceptr(ptr));
	C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, reinterpret_cast<void *>(start)));
	return { ptrdiff_t(CUdeviceptr(ptr) - start),
		 std::string{ 1, 'c' }.append(handle.reserved, sizeof(handle.reserved)) };
}

/* Another process's pieces, side by side in this one. */
class Mapping
{
      public:
	~Mapping()
	{
		if (!start || getpid() != pid)
			return;

		/* Unmapping does not wait for kernels. At exit these calls fail, harmlessly. */
		int before = 0;

		cudaGetDevice(&before);
		for (int user : users) {
			cudaSetDevice(user);
			cudaDeviceSynchronize();
		}
		if (mapped)
			DRIVER(cuMemUnmap)(start, mapped);
		DRIVER(cuMemAddressFree)(start, size);
		c10::cuda::MaybeSetDevice(DeviceIndex(before));
		(void)cudaGetLastError();
	}

	void open(std::string_view text)
	{
		Handle handle;

		text.remove_prefix(TAG.size());
		TORCH_CHECK(text.size() > sizeof(handle) && text.size() % sizeof(size_t) == 0,
			    "libpinned: the handle of a CUDA tensor has been cut short");

		std::vector<size_t> sizes((text.size() - sizeof(handle)) / sizeof(size_t));
		DeviceIndex device = c10::cuda::current_device();
		int fd = socket_open();
		auto closing = c10::make_scope_exit([&] { close(fd); });

		memcpy(&handle, text.data(), sizeof(handle));
		memcpy(sizes.data(), text.data() + sizeof(handle), text.size() - sizeof(handle));
		for (int option : { SO_RCVTIMEO, SO_SNDTIMEO })
			setsockopt(fd, SOL_SOCKET, option, &ANSWER_TIME, sizeof(ANSWER_TIME));
		system_check(connect(fd, reinterpret_cast<sockaddr *>(&handle.name),
				     std::min(handle.name_size, sizeof(handle.name))),
			     "reach the process that sent a CUDA tensor, which must stay alive");

		C10_CUDA_CHECK(cudaSetDevice(device));
		for (size_t piece : sizes)
			size += piece;
		DRIVER_CHECK(cuMemAddressReserve, &start, size, 0, 0, 0);
		for (size_t piece : sizes) {
			piece_map(piece_ask(fd, handle.first), piece);
			handle.first.address += piece;
		}
		driver_check(grant(device), "cuMemSetAccess");

		/* PyTorch may have turned peer access on already for any GPU in use. */
		for (DeviceIndex peer = 0; peer < c10::cuda::device_count(); peer++)
			if (peer != device && c10::cuda::hasPrimaryContext(peer))
				grant(peer);
	}

	CUresult grant(int device)
	{
		CUmemAccessDesc access = {};

		access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
		access.location.id = device;
		access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

		CUresult result = DRIVER(cuMemSetAccess)(start, size, &access, 1);

		if (!result)
			users.insert(device);
		return result;
	}

	CUdeviceptr start = 0;

      private:
	/* Returns the piece's descriptor. */
	static int piece_ask(int fd, const Request &request)
	{
		Answer answer;
		int piece;

		system_check(TEMP_FAILURE_RETRY(send(fd, &request, sizeof(request), MSG_NOSIGNAL)),
			     "ask the process that sent a CUDA tensor for its memory");
		system_check(TEMP_FAILURE_RETRY(recvmsg(fd, &answer.message, MSG_CMSG_CLOEXEC)),
			     "get an answer from the process that sent a CUDA tensor");
		driver_check(answer.result, "exporting a CUDA tensor in the process that sent it");

		cmsghdr *rights = CMSG_FIRSTHDR(&answer.message);

		TORCH_CHECK(rights && rights->cmsg_len == CMSG_LEN(sizeof(piece)),
			    "libpinned: cannot receive a CUDA tensor: too many files are open");
		memcpy(&piece, CMSG_DATA(rights), sizeof(piece));
		return piece;
	}

	/* Closes @fd. The mapping alone keeps the memory. */
	void piece_map(int fd, size_t length)
	{
		auto closing = c10::make_scope_exit([&] { close(fd); });
		CUmemGenericAllocationHandle piece;

		DRIVER_CHECK(cuMemImportFromShareableHandle, &piece,
			     reinterpret_cast<void *>(intptr_t(fd)),
			     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);

		CUresult result = DRIVER(cuMemMap)(start + mapped, length, 0, piece, 0);

		DRIVER(cuMemRelease)(piece);
		driver_check(result, "cuMemMap");
		mapped += length;
	}

	const pid_t pid = getpid();
	size_t size = 0, mapped = 0;
	std::set<int> users; /* the devices that may reach it */
};

/* PyTorch's allocator, able to receive our handles as well as its own. */
class Receiver : public StockAllocator
{
      public:
	using StockAllocator::StockAllocator;

	std::shared_ptr<void> getIpcDevPtr(std::string handle) override
	{
		if (handle.compare(0, TAG.size(), TAG))
			return stock->getIpcDevPtr(handle);

		std::lock_guard guard(mutex);
		std::shared_ptr<Mapping> mapping = mappings[handle].lock();

		if (!mapping) {
			mapping = std::make_shared<Mapping>();
			mapping->open(handle);
			mappings[handle] = mapping;
			forget_unused();
		}
		return { mapping, reinterpret_cast<void *>(mapping->start) };
	}

	void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override
	{
		stock->enablePeerAccess(device, owner);

		std::lock_guard guard(mutex);

		for (auto &[handle, known] : mappings)
			if (auto mapping = known.lock())
				mapping->grant(device);
	}

	cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device,
				size_t size, cudaStream_t stream, bool peer_access) override
	{
		/* Without peer access, only this call copies mapped memory between GPUs. */
		if (!peer_access && to_device != from_device)
			return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
		return stock->memcpyAsync(to, to_device, from, from_device, size, stream,
					  peer_access);
	}

      private:
	void forget_unused()
	{
		if (mappings.size() < forget_at)
			return;
		for (auto known = mappings.begin(); known != mappings.end();)
			known = known->second.expired() ? mappings.erase(known) : std::next(known);
		forget_at = 2 * mappings.size();
	}

	std::mutex mutex;
	std::map<std::string, std::weak_ptr<Mapping>> mappings;
	size_t forget_at = 0;
};

} // namespace pinned_shim::ipc

#endif
