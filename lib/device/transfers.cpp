#include "dscheckpoint/cuda.hpp"

#include "device/strided.hpp"

namespace dscheckpoint::cuda {
namespace {

template <class View>
View view_of(const std::shared_ptr<device::Stream>& stream, const void* first,
             std::uint64_t size_bytes, const device::Packing* packing = nullptr) {
  if (size_bytes == 0) return {};
  auto range = std::make_shared<device::Range>(stream, reinterpret_cast<std::uintptr_t>(first));
  if (packing == nullptr || packing->is_contiguous()) return {std::move(range), 0, size_bytes};
  return {std::make_shared<device::StridedRange>(std::move(range), *packing), 0, size_bytes};
}

} // namespace

Transfers::Transfers(int device, CUstream_st* stream)
    : stream_(std::make_shared<device::Stream>(device)) {
  follow(stream);
}

void Transfers::follow(CUstream_st* stream) const { stream_->follow(stream); }

Data Transfers::data(const void* memory, std::uint64_t size_bytes) const {
  return view_of<Data>(stream_, memory, size_bytes);
}

Target Transfers::target(void* memory, std::uint64_t size_bytes) const {
  return view_of<Target>(stream_, memory, size_bytes);
}

Data Transfers::data(const void* first, std::size_t element_bytes, const Shape& shape,
                     const std::vector<std::int64_t>& strides_bytes) const {
  const device::Packing packing(element_bytes, shape, strides_bytes);
  return view_of<Data>(stream_, first, packing.size_bytes(), &packing);
}

Target Transfers::target(void* first, std::size_t element_bytes, const Shape& shape,
                         const std::vector<std::int64_t>& strides_bytes) const {
  const device::Packing packing(element_bytes, shape, strides_bytes);
  return view_of<Target>(stream_, first, packing.size_bytes(), &packing);
}

} // namespace dscheckpoint::cuda
