// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Distributions backport mm changes, so a version number says nothing. Kbuild
 * compiles this once per feature, and defines HAVE_<feature> where it compiles.
 */
#include <linux/mm.h>

void probe(struct vm_area_struct *vma);

void probe(struct vm_area_struct *vma)
{
#ifdef PROBE_VM_FLAGS_SET
	vm_flags_set(vma, VM_DONTEXPAND);
#endif
}
