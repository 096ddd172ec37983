// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Finds out which calls the kernel has. Its version number would not tell, since
 * distributions backport changes. Kbuild compiles this file once for each feature,
 * and defines HAVE_<feature> if that succeeds.
 */
#include <linux/mm.h>
#include <linux/sysfs.h>
#include <linux/xarray.h>

void probe(struct vm_area_struct *vma);

void probe(struct vm_area_struct *vma)
{
#ifdef PROBE_ESSENTIALS
	/* The newest calls that the module needs and compat.h has no replacement for. */
	struct xarray *array = vma->vm_private_data;
	unsigned long index;
	char *entry;

	xa_for_each_range(array, index, entry, 0, 1)
		sysfs_emit(entry, "%lu", index);
#endif
#ifdef PROBE_FOLIOS
	folio_put(__folio_alloc_node(GFP_KERNEL, 0, 0));
#endif
#ifdef PROBE_VM_FLAGS_SET
	vm_flags_set(vma, VM_DONTEXPAND);
#endif
}
