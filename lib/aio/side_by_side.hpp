// Making many small, independent calls to storage at once, since each may wait for a server.
#pragma once

#include <cstddef>
#include <functional>

namespace dscheckpoint::aio {

// Calls `work` for each index below `count`, on up to 16 threads, one of which is the caller's.
// Another thread is started only for each `per_thread` calls. If there is none to be had, the
// others do its share. After a failure no more calls start, and one of the failures is thrown.
// Unlike a WorkerGroup it reports no progress, and nothing can cancel it.
void side_by_side(std::size_t count, const std::function<void(std::size_t index)>& work,
                  std::size_t per_thread = 32);

} // namespace dscheckpoint::aio
