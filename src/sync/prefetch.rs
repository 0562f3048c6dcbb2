//! A hint to the CPU. It changes speed only, and does nothing where it is not supported.

/// Starts loading the cache line at the start of `value`.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    let line = std::ptr::from_ref(value).cast::<i8>();
    #[cfg(all(target_arch = "x86_64", not(dripgate_portable)))]
    // SAFETY: SSE is part of x86_64, and a prefetch neither faults nor changes any value.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
    }
    let _ = line;
}
