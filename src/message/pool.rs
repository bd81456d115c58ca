//! An object pool for message allocations.
//!
//! A message is usually built on one thread and dropped on another, and a cross-thread free costs
//! more than the remainder of a send. Each thread therefore caches two free lists, and exchanges
//! complete lists with a global pool of bounded size.

use std::cell::RefCell;
use std::mem;

use triomphe::UniqueArc;

use super::content::Content;
use super::prefetch::{
    BODY_PREFETCH_DISTANCE, HEADER_PREFETCH_DISTANCE, prefetch_buffer, prefetch_content,
};

/// The size at which a free list is full.
const FREE_LIST_BYTES: usize = 32 << 10;
const MAX_GLOBAL_LISTS: usize = 256;

/// No other lock is acquired while this one is held, so it needs no model checking.
static GLOBAL_POOL: parking_lot::Mutex<GlobalPool> =
    parking_lot::Mutex::new(GlobalPool { full_lists: Vec::new(), empty_lists: Vec::new() });

thread_local! {
    static THREAD_CACHE: RefCell<ThreadCache> =
        const { RefCell::new(ThreadCache { active: FreeList::EMPTY, standby: FreeList::EMPTY }) };
}

/// Returns cleared content from the pool, or allocates it if the pool is empty.
#[inline]
pub(super) fn acquire_content() -> UniqueArc<Content> {
    THREAD_CACHE
        .try_with(|cache| cache.borrow_mut().pop_content())
        .ok()
        .flatten()
        .unwrap_or_else(|| UniqueArc::new(Content::default()))
}

/// Clears `content` and returns it to the pool.
#[inline]
pub(super) fn release_content(mut content: UniqueArc<Content>) {
    let size_bytes = content.reset();
    // During thread exit the cache may already be destroyed; `content` is then freed.
    let _ = THREAD_CACHE.try_with(|cache| cache.borrow_mut().push_content(content, size_bytes));
}

struct GlobalPool {
    full_lists: Vec<FreeList>,
    empty_lists: Vec<FreeList>,
}

struct FreeList {
    /// Cleared content, with its memory usage in bytes.
    entries: Vec<(UniqueArc<Content>, usize)>,
    total_bytes: usize,
}

impl FreeList {
    const EMPTY: Self = Self { entries: Vec::new(), total_bytes: 0 };
}

struct ThreadCache {
    active: FreeList,
    standby: FreeList,
}

impl ThreadCache {
    #[inline(always)]
    fn pop_content(&mut self) -> Option<UniqueArc<Content>> {
        if self.active.total_bytes == 0 {
            self.replace_empty_list();
        }
        let (content, size_bytes) = self.active.entries.pop()?;
        self.active.total_bytes -= size_bytes;
        if let Some((upcoming, _)) = self.active.entries.iter().nth_back(HEADER_PREFETCH_DISTANCE) {
            prefetch_content(upcoming);
        }
        if let Some((upcoming, _)) = self.active.entries.iter().nth_back(BODY_PREFETCH_DISTANCE) {
            prefetch_buffer(upcoming);
        }
        Some(content)
    }

    #[inline]
    fn push_content(&mut self, content: UniqueArc<Content>, size_bytes: usize) {
        if self.active.total_bytes >= FREE_LIST_BYTES {
            self.replace_full_list();
        }
        self.active.entries.push((content, size_bytes));
        self.active.total_bytes += size_bytes;
    }

    #[cold]
    fn replace_empty_list(&mut self) {
        mem::swap(&mut self.active, &mut self.standby);
        if self.active.total_bytes == 0 {
            let mut pool = GLOBAL_POOL.lock();
            if let Some(full_list) = pool.full_lists.pop() {
                let empty_list = mem::replace(&mut self.active, full_list);
                if pool.empty_lists.len() < MAX_GLOBAL_LISTS {
                    pool.empty_lists.push(empty_list);
                }
            }
        }
    }

    #[cold]
    fn replace_full_list(&mut self) {
        mem::swap(&mut self.active, &mut self.standby);
        if self.active.total_bytes > 0 {
            let mut pool = GLOBAL_POOL.lock();
            if pool.full_lists.len() < MAX_GLOBAL_LISTS {
                let empty_list = pool.empty_lists.pop().unwrap_or(FreeList::EMPTY);
                pool.full_lists.push(mem::replace(&mut self.active, empty_list));
            } else {
                drop(pool);
                self.active.entries.clear();
                self.active.total_bytes = 0;
            }
        }
    }
}
