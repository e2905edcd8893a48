//! The clocks that the kernel side reads too.

use std::time::Duration;

use nix::time::ClockId;

/// Unlike `Instant`, it goes on through a suspend.
pub fn since_boot() -> Duration {
    read(ClockId::CLOCK_BOOTTIME)
}

pub fn boot_ns() -> u64 {
    since_boot().as_nanos() as u64
}

pub fn boot_secs() -> u32 {
    since_boot().as_secs() as u32
}

pub fn tai_ns() -> u64 {
    read(ClockId::CLOCK_TAI).as_nanos() as u64
}

/// TAI minus UTC in nanoseconds: a whole number of seconds, which a time daemon may set at any time.
pub fn tai_offset() -> u64 {
    // A pause or a clock step between the two readings would count as offset.
    let sample = || {
        let utc = read(ClockId::CLOCK_REALTIME);
        (read(ClockId::CLOCK_TAI).saturating_sub(utc) + Duration::from_millis(500)).as_secs()
    };
    sample().min(sample()) * 1_000_000_000
}

fn read(clock: ClockId) -> Duration {
    clock.now().map(Duration::from).unwrap_or_default()
}
