//! A copy-on-write reference to pooled message content.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use triomphe::Arc;

use super::content::Content;
use super::{DEFAULT_PRIORITY, pool, prefetch};

const MISSING_CONTENT: &str = "a Message always has content";

/// A reference to a message's content. Dropping the last reference returns the content to the pool.
/// A queue stores an empty reference for a message that is only on disk.
#[derive(Clone, Default)]
pub(crate) struct ContentRef(Option<Arc<Content>>);

impl ContentRef {
    #[inline]
    pub(super) fn build(initialize: impl FnOnce(&mut Content)) -> Self {
        let mut content = pool::acquire_content();
        content.priority = DEFAULT_PRIORITY;
        initialize(&mut content);
        Self(Some(content.shareable()))
    }

    #[inline]
    pub(crate) fn is_present(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn is_same_allocation(&self, other: &Self) -> bool {
        matches!((&self.0, &other.0), (Some(left), Some(right)) if Arc::ptr_eq(left, right))
    }

    /// Records that `count` queue entries share one charge for this content.
    #[inline]
    pub(crate) fn set_queued_copy_count(&self, count: u32) {
        self.get().queued_copy_count.0.store(count, Relaxed);
    }

    /// Decrements the count of queued copies. Returns `true` for the last copy, or if no count is
    /// set.
    #[inline]
    pub(crate) fn release_queued_copy(&self) -> bool {
        self.0.as_ref().is_none_or(|content| {
            let count = &content.queued_copy_count.0;
            matches!(
                count.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)),
                Ok(1) | Err(_)
            )
        })
    }

    #[cfg(test)]
    pub(super) fn into_allocation(mut self) -> Option<Arc<Content>> {
        self.0.take()
    }

    #[inline]
    pub(crate) fn prefetch_headers(&self) {
        if let Some(content) = &self.0 {
            prefetch::prefetch_content(content);
        }
    }

    /// Prefetches the properties of a message that a selector is about to evaluate.
    #[inline]
    pub(crate) fn prefetch_fields(&self) {
        if let Some(content) = &self.0 {
            prefetch::prefetch_fields(content);
        }
    }

    #[inline]
    pub(crate) fn prefetch_body(&self) {
        if let Some(content) = &self.0 {
            prefetch::prefetch_body(content);
        }
    }

    #[inline]
    pub(super) fn get(&self) -> &Content {
        self.0.as_ref().expect(MISSING_CONTENT)
    }

    #[inline]
    pub(super) fn make_mut(&mut self) -> &mut Content {
        let content = self.0.as_mut().expect(MISSING_CONTENT);
        if !content.is_unique() {
            replace_with_copy(content);
        }
        Arc::get_mut(content).expect("the content is unique after copy-on-write")
    }
}

impl Drop for ContentRef {
    #[inline]
    fn drop(&mut self) {
        if let Some(content) = self.0.take() {
            release_if_unique(content);
        }
    }
}

/// The copy comes from the pool, because the pool would otherwise grow by one entry for each copy.
#[cold]
fn replace_with_copy(content: &mut Arc<Content>) {
    let mut copy = ContentRef::build(|pooled_content| pooled_content.clone_from(content));
    // Dropping `copy` then releases the original if its other references were dropped concurrently.
    mem::swap(copy.0.as_mut().expect(MISSING_CONTENT), content);
}

fn release_if_unique(content: Arc<Content>) {
    if let Ok(content) = Arc::try_unique(content) {
        pool::release_content(content);
    }
}
