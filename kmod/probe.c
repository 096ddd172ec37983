// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Distributions backport mm changes, so a version number says nothing. Kbuild
 * compiles this once per feature, and defines HAVE_<feature> where it compiles.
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
