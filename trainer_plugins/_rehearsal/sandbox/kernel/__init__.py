"""Has the kernel contain the job, which holds for programs in any language."""
