//! The CPU's counter, through quanta.

use std::sync::OnceLock;

use crate::engine::time::{Tick, TickLength};

#[derive(Clone, Debug)]
pub struct Counter {
    clock: quanta::Clock,
    origin: u64,
}

impl Counter {
    /// The counter, starting from zero now, if it can be trusted.
    pub fn get() -> Option<Self> {
        static CLOCK: OnceLock<Option<quanta::Clock>> = OnceLock::new();
        let clock = CLOCK.get_or_init(|| kernel_uses_counter().then(quanta::Clock::new)).clone()?;
        Some(Self { origin: clock.raw(), clock })
    }

    #[inline(always)]
    pub fn now(&self) -> Tick {
        // Another core's counter may lag the origin by a few cycles.
        self.clock.raw().saturating_sub(self.origin)
    }

    #[inline]
    pub fn now_ordered(&self) -> Tick {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: SSE2 is part of x86_64, and `lfence` only waits for earlier instructions.
        unsafe {
            std::arch::x86_64::_mm_lfence();
        }
        // The kernel's own reading starts with the barrier that this CPU needs.
        #[cfg(not(target_arch = "x86_64"))]
        std::hint::black_box(std::time::Instant::now());
        self.now()
    }

    pub fn tick_length(&self) -> TickLength {
        TickLength(self.clock.delta_as_nanos(0, 1 << 32))
    }
}

/// quanta asks only the CPU whether its counter is steady. The kernel also compares it across
/// cores and sockets, and knows about hypervisors that move it.
fn kernel_uses_counter() -> bool {
    const SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    !cfg!(dripgate_portable)
        && std::fs::read_to_string(SOURCE)
            .is_ok_and(|name| matches!(name.trim(), "tsc" | "arch_sys_counter"))
}
