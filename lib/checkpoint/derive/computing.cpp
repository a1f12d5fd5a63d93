#include "checkpoint/derive/computing.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "format/floats.hpp"

#include <bit>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::uint64_t most_scratch_bytes = std::uint64_t{48} << 20;

std::uint64_t element_bytes(DType dtype) { return element_bits(dtype) / 8; }

// What one element of the result takes in all its terms.
std::uint64_t input_bytes(const DerivedTensor& tensor) {
  std::uint64_t total = 0;
  for (const Term& term : *tensor.recipe) total += element_bytes(term.dtype);
  return total;
}

// Gathers reads, so that each set is read in one pass, and the arithmetic that follows them.
class Computation {
public:
  Computation(aio::Context& context, std::uint64_t scratch_bytes) : context_(context) {
    if (scratch_bytes > 0) scratch_.emplace(context.buffer_pool(), scratch_bytes);
  }

  void add(const DerivedRange& range) {
    const DerivedTensor& tensor = *range.tensor;
    if (tensor.is_copy()) return add_read(tensor.recipe->front(), range.offset, range.out);
    const std::uint64_t width = element_bytes(tensor.dtype);
    const std::uint64_t count = range.out.size() / width;
    // A power of two cuts the terms between their blocks.
    const std::uint64_t most = std::bit_floor(most_scratch_bytes / input_bytes(tensor));
    for (std::uint64_t done = 0; done < count; done += most) {
      add_sum(tensor, range.offset / width + done, std::min(most, count - done),
              &range.out[done * width]);
    }
  }

  void run() {
    constexpr std::size_t most_sets_at_once = 8;
    const std::vector<std::pair<const TensorSet*, std::vector<TensorRange>>> reads(reads_.begin(),
                                                                                   reads_.end());
    aio::WorkerGroup group(context_, "load", 0);
    aio::WorkerGroup::Tickets tickets(group, reads.size());
    const auto workers = static_cast<unsigned>(std::min(reads.size(), most_sets_at_once));
    group.run(workers, [&](unsigned /*worker*/) {
      while (const auto index = tickets.take()) reads[*index].first->read(reads[*index].second);
    });
    group.for_each(sums_.size(), 0, [&](std::size_t index, auto) { sums_[index].run(); });
    reads_.clear();
    sums_.clear();
    used_bytes_ = 0;
  }

private:
  struct Sum {
    const DerivedTensor* tensor;
    std::vector<format::Addend> addends;
    std::size_t count;
    std::byte* out;

    void run() const {
      const std::optional<double> overflow =
          format::combine_floats(addends, count, tensor->dtype, out);
      if (!overflow) return;
      throw Error(Fault{.cause = text("tensor {} holds {:g}, which is too large for {}",
                                      quote(tensor->name), *overflow, to_string(tensor->dtype)),
                        .tensors = {tensor->name},
                        .advice = "Choose a wider dtype, or select the other tensors"});
    }
  };

  void add_read(const Term& term, std::uint64_t offset, std::span<std::byte> out) {
    for (const Stretch& each : term.part(offset, out.size()).stretches) {
      reads_[each.set].push_back({each.tensor, each.offset, {out.data(), each.size_bytes}});
      out = out.subspan(each.size_bytes);
    }
  }

  void add_sum(const DerivedTensor& tensor, std::uint64_t first, std::uint64_t count,
               std::byte* out) {
    constexpr std::uint64_t job_elements = 1 << 18;
    const std::span scratch = scratch_.value().buffer.bytes();
    if (used_bytes_ + count * input_bytes(tensor) > scratch.size()) run();
    std::vector<format::Addend> addends;
    for (const Term& term : *tensor.recipe) {
      const std::span room = scratch.subspan(used_bytes_, count * element_bytes(term.dtype));
      used_bytes_ += room.size();
      add_read(term, first * element_bytes(term.dtype), room);
      addends.push_back({term.dtype, room.data(), term.weight});
    }
    for (std::uint64_t done = 0; done < count; done += job_elements) {
      const std::uint64_t own = std::min(job_elements, count - done);
      sums_.push_back({&tensor, addends, own, out + done * element_bytes(tensor.dtype)});
      for (format::Addend& each : addends) each.elements += own * element_bytes(each.dtype);
    }
  }

  aio::Context& context_;
  std::optional<aio::BufferPool::Loan> scratch_;
  std::uint64_t used_bytes_ = 0;
  std::map<const TensorSet*, std::vector<TensorRange>> reads_;
  std::vector<Sum> sums_;
};

} // namespace

void compute(aio::Context& context, std::span<const DerivedRange> ranges) {
  std::uint64_t scratch_bytes = 0;
  for (const auto& [tensor, offset, out] : ranges) {
    if (!tensor->is_copy())
      scratch_bytes += out.size() / element_bytes(tensor->dtype) * input_bytes(*tensor);
  }
  // Few sizes let the pool give each buffer out again.
  Computation computation(context, scratch_bytes > most_scratch_bytes / 8 ? most_scratch_bytes
                                                                          : scratch_bytes);
  for (const DerivedRange& range : ranges) computation.add(range);
  computation.run();
}

std::string compute_whole(aio::Context& context, const DerivedTensor& tensor) {
  std::string bytes(tensor.size_bytes(), '\0');
  compute(context, std::array{DerivedRange{&tensor, 0, std::as_writable_bytes(std::span(bytes))}});
  return bytes;
}

} // namespace dscheckpoint::checkpoint
