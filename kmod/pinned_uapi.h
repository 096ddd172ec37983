/* SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR MIT) */
/*
 * The interface of /dev/pinned. See Documentation/ABI/dev-pinned.
 *
 * A lease is a sparse file of zeroed huge pages. Map it with MAP_SHARED; the
 * mapping is huge wherever address and offset agree modulo PINNED_PAGE_SIZE.
 *
 * Sizes and offsets are multiples of PINNED_PAGE_SIZE. Flags that are not
 * defined, and reserved fields, must be zero, or the call is EINVAL.
 */
#ifndef _UAPI_LINUX_PINNED_H
#define _UAPI_LINUX_PINNED_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define PINNED_PAGE_SIZE (1ULL << 21)

/* No range of a lease ends past this offset. */
#define PINNED_LEASE_MAX (1ULL << 46)

/* Every node that the caller's cpuset allows, nearest first. */
#define PINNED_NODE_ANY (-1)

/**
 * struct pinned_lease_args - argument of PINNED_IOC_LEASE
 * @size: bytes to hold at offset 0; 0 gives an empty lease
 * @node: NUMA node of the pages, or PINNED_NODE_ANY
 * @flags: zero
 * @available: set to the bytes that this caller could now get, even on ENOMEM and
 *	EDQUOT. If @size is 0, that includes pages that a request would wait for
 * @reserved: zero
 */
struct pinned_lease_args {
	__u64 size;
	__s32 node;
	__u32 flags;
	__u64 available;
	__u64 reserved[3];
};

/**
 * struct pinned_range_args - argument of PINNED_IOC_FILL and PINNED_IOC_RELEASE
 * @offset: start of the range
 * @size: length of the range, not 0
 * @node: FILL: as for PINNED_IOC_LEASE. RELEASE: 0 or PINNED_NODE_ANY
 * @flags: zero
 * @available: FILL: as for PINNED_IOC_LEASE. RELEASE: left alone
 * @reserved: zero
 */
struct pinned_range_args {
	__u64 offset;
	__u64 size;
	__s32 node;
	__u32 flags;
	__u64 available;
	__u64 reserved[2];
};

#define PINNED_INFO_SEALED (1U << 0)

/**
 * struct pinned_info_args - result of PINNED_IOC_INFO
 * @size: end of the highest range ever filled, as fstat() gives it
 * @held: bytes that have pages; less than @size if there are holes
 * @flags: PINNED_INFO_*; ignore those you do not know
 * @pad: set to zero
 * @reserved: set to zero
 */
struct pinned_info_args {
	__u64 size;
	__u64 held;
	__u32 flags;
	__u32 pad;
	__u64 reserved[3];
};

#define PINNED_NAME_SIZE 64
#define PINNED_NAME_IN_SCOPE (1U << 0)

/**
 * struct pinned_name_args - argument of PINNED_IOC_LINK, PINNED_IOC_OPEN and PINNED_IOC_UNLINK
 * @name: letters, digits, '_', '-' and '.', the last two not first; ends in NUL
 * @mode: LINK: 0600, or 0660 to admit the caller's group. Otherwise zero
 * @flags: UNLINK: may be PINNED_NAME_IN_SCOPE. Otherwise zero
 * @scope: with that flag, the scope to use in place of the caller's. Otherwise zero
 * @pad: zero
 * @reserved: zero
 */
struct pinned_name_args {
	char name[PINNED_NAME_SIZE];
	__u32 mode;
	__u32 flags;
	__u32 scope;
	__u32 pad;
	__u64 reserved[2];
};

#define PINNED_IOC_MAGIC 0xB9

/*
 * On /dev/pinned: returns a new O_CLOEXEC lease, all or nothing.
 * ENOMEM: the reserve has too few pages.
 * EDQUOT: the user's quota would be exceeded.
 * EINVAL: a bad argument, or a node that has no memory or is outside the caller's cpuset.
 */
#define PINNED_IOC_LEASE _IOWR(PINNED_IOC_MAGIC, 0x40, struct pinned_lease_args)

/*
 * On a lease. These fail with EPERM unless the caller created the lease and has not
 * sealed it, except that sealing a sealed lease does nothing.
 *
 * FILL puts pages in a hole or past the end, all or nothing. It fails with EEXIST
 * if part of the range has pages, and otherwise as PINNED_IOC_LEASE does.
 * RELEASE takes the range's pages out of every mapping and gives them back. It
 * skips holes.
 * SEAL forbids FILL and RELEASE for good, so that others can rely on the pages.
 */
#define PINNED_IOC_FILL _IOWR(PINNED_IOC_MAGIC, 0x41, struct pinned_range_args)
#define PINNED_IOC_RELEASE _IOW(PINNED_IOC_MAGIC, 0x42, struct pinned_range_args)
#define PINNED_IOC_SEAL _IO(PINNED_IOC_MAGIC, 0x43)

/* On a lease, by anyone who has it. */
#define PINNED_IOC_INFO _IOR(PINNED_IOC_MAGIC, 0x44, struct pinned_info_args)

/*
 * On a sealed lease with no holes, by the process that created it: gives it a
 * name, which keeps it when all its holders have gone. EEXIST: the name is taken.
 */
#define PINNED_IOC_LINK _IOW(PINNED_IOC_MAGIC, 0x45, struct pinned_name_args)

/*
 * On /dev/pinned. OPEN returns an O_CLOEXEC descriptor of a named lease, and UNLINK
 * removes the name. ENOENT: there is none. EACCES: it is another user's.
 */
#define PINNED_IOC_OPEN _IOW(PINNED_IOC_MAGIC, 0x46, struct pinned_name_args)
#define PINNED_IOC_UNLINK _IOW(PINNED_IOC_MAGIC, 0x47, struct pinned_name_args)

#endif /* _UAPI_LINUX_PINNED_H */
