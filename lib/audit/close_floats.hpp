// The commonest comparison: two runs of BF16 or of F32 whose elements differ only a little.
#pragma once

#include <cstddef>

namespace dscheckpoint::auditing {

// The count of elements whose bits differ, or -1 unless each pair is finite and less than `bound`
// apart. `width` is 2 or 4, and `size_bytes` a multiple of 32. It needs AVX2.
int count_close_changes_avx2(unsigned width, const void* one, const void* other,
                             std::size_t size_bytes, float bound);

} // namespace dscheckpoint::auditing
