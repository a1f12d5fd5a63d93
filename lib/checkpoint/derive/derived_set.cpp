#include "checkpoint/derive/derived_set.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "checkpoint/derive/computing.hpp"
#include "checkpoint/write/sources.hpp"

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::uint64_t derived_window_bytes = std::uint64_t{16} << 20;

template <class Values> Values permuted(const Values& values, std::span<const std::size_t> order) {
  Values out;
  for (const std::size_t axis : order) out.push_back(values[axis]);
  return out;
}

// A part of a tensor or of a file's own bytes, and where the whole goes.
struct Delivery {
  std::size_t index; // as in TensorRange
  std::uint64_t offset;
  std::uint64_t size_bytes;
  const Target* target;
  std::uint64_t target_offset;
  std::optional<Box> box = std::nullopt; // if the tensor's axes change their order
};

class DerivedSet final : public TensorSet {
public:
  DerivedSet(aio::Context& context, Derivation derivation)
      : context_(context), derivation_(std::move(derivation)), manifest_(outline_of(derivation_)) {
    for (const DerivedFile& file : derivation_.files) {
      const Stretch own = file.stretch.value_or(Stretch{});
      file_bytes_.push_back({file.path,
                             DType::u8,
                             {own.size_bytes},
                             std::make_shared<Recipe>(1, Term{DType::u8, {own}})});
    }
  }

  [[nodiscard]] std::string_view format() const override {
    return derivation_.sets.front()->format();
  }
  [[nodiscard]] const store::Place& path() const override {
    return derivation_.sets.front()->path();
  }
  [[nodiscard]] const Manifest& manifest() const override { return manifest_; }
  [[nodiscard]] Manifest take_manifest() override { return std::move(manifest_); }
  [[nodiscard]] std::unique_ptr<TensorSet> reopen(aio::Context& /*context*/) const override {
    refuse("the result of a conversion cannot be opened again");
  }

  void load(std::span<const Wanted> wanted, std::optional<Clip> clip) const override {
    Plan plan{clip.value_or(Clip{0, UINT64_MAX})};
    for (const Wanted& each : wanted) {
      if (each.slice) refuse("the result of a conversion has no slices");
      if (each.file == nullptr) {
        add(plan, holder(*each.tensor), each.target, each.offset);
        continue;
      }
      std::uint64_t offset = own_bytes(manifest_, *each.file);
      cut(plan, {tensors().size() + static_cast<std::size_t>(each.file - manifest_.files.data()), 0,
                 offset, each.target, 0});
      for (const std::size_t index : each.file->tensors) {
        add(plan, holder(index), each.target, offset);
        offset += size_bytes(index);
      }
    }
    for (const auto& [set, whole] : plan.forwarded) set->load(whole, clip);
    deliver_all(plan);
  }

  void read(std::span<const TensorRange> ranges) const override {
    std::vector<DerivedRange> computed;
    for (const auto& [index, offset, target] : ranges) {
      const std::span out = target.lend(0, target.size_bytes());
      if (index < tensors().size()) {
        computed.push_back({&derivation_.tensors[index], offset, out});
      } else if (const DerivedFile& file = derivation_.files[index - tensors().size()];
                 file.stretch) {
        computed.push_back({&file_bytes_[index - tensors().size()], offset, out});
      } else {
        file.data.read(offset, out);
      }
    }
    compute(context_, computed);
  }

  void confirm() const override {
    for (const std::shared_ptr<const TensorSet>& set : derivation_.sets) set->confirm();
    SourceCheck check;
    for (const DerivedFile& file : derivation_.files) check(file.data);
  }

  void load_confirmed(std::span<const Wanted> wanted, Targets /*targets*/) const override {
    load(wanted, std::nullopt);
    confirm();
  }

private:
  struct Plan {
    Clip clip;
    // Tensors that are whole tensors of a source go straight from its pipeline to their targets.
    std::map<const TensorSet*, std::vector<Wanted>> forwarded = {};
    std::vector<std::vector<Delivery>> windows = {};
    std::uint64_t last_window_bytes = 0;
    std::uint64_t total_bytes = 0;

    void add(const Delivery& delivery) {
      if (windows.empty() || last_window_bytes + delivery.size_bytes > derived_window_bytes) {
        windows.emplace_back();
        last_window_bytes = 0;
      }
      windows.back().push_back(delivery);
      last_window_bytes += delivery.size_bytes;
      total_bytes += delivery.size_bytes;
    }
  };

  void add(Plan& plan, std::size_t index, const Target* target, std::uint64_t offset) const {
    const DerivedTensor& tensor = derivation_.tensors[index];
    const std::uint64_t size = tensor.size_bytes();
    if (size == 0 || offset >= plan.clip.end || offset + size <= plan.clip.begin) return;
    if (!tensor.axis_order.empty()) {
      const std::uint64_t width = element_bits(tensor.dtype) / 8;
      for (std::uint64_t done = 0; done < size;) {
        const Box box = format::box_from(tensor.shape, done / width, derived_window_bytes / width);
        plan.add({index, done, byte_size(tensor.dtype, box.shape), target, offset, box});
        done += byte_size(tensor.dtype, box.shape);
      }
      return;
    }
    const std::vector<Stretch>& stretches = tensor.recipe->front().stretches;
    const Stretch& first = stretches.front();
    if (tensor.is_copy() && stretches.size() == 1 && first.set->size_bytes(first.tensor) == size) {
      return plan.forwarded[first.set].push_back(
          {nullptr, &first.set->tensors()[first.tensor], target, offset});
    }
    cut(plan, {index, 0, size, target, offset});
  }

  static void cut(Plan& plan, Delivery whole) {
    constexpr std::uint64_t part_bytes = derived_window_bytes / 4;
    for (const std::uint64_t size = whole.size_bytes; whole.offset < size;
         whole.offset += part_bytes) {
      whole.size_bytes = std::min(part_bytes, size - whole.offset);
      const std::uint64_t at = whole.target_offset + whole.offset;
      if (at < plan.clip.end && at + whole.size_bytes > plan.clip.begin) plan.add(whole);
    }
  }

  // While one window is being computed or delivered, the others keep the storage busy.
  void deliver_all(const Plan& plan) const {
    constexpr std::size_t most_lanes = 3;
    if (plan.windows.empty()) return;
    aio::WorkerGroup group(context_, "load", plan.total_bytes);
    aio::WorkerGroup::Tickets tickets(group, plan.windows.size());
    group.run(
        static_cast<unsigned>(std::min(plan.windows.size(), most_lanes)), [&](unsigned /*lane*/) {
          const aio::BufferPool::Loan memory(context_.buffer_pool(),
                                             std::min(plan.total_bytes, derived_window_bytes));
          while (const std::optional<std::uint64_t> number = tickets.take()) {
            std::vector<TensorRange> ranges;
            std::byte* next = memory.buffer.data();
            for (const Delivery& each : plan.windows[*number]) {
              ranges.push_back({each.index, each.offset, {next, each.size_bytes}});
              next += each.size_bytes;
            }
            read(ranges);
            for (std::size_t i = 0; i < ranges.size(); ++i) {
              deliver(plan.windows[*number][i], ranges[i].out.lend(0, ranges[i].out.size_bytes()));
              group.advance(ranges[i].out.size_bytes());
            }
          }
        });
  }

  void deliver(const Delivery& delivery, std::span<const std::byte> bytes) const {
    if (!delivery.box)
      return delivery.target->write(delivery.target_offset + delivery.offset, bytes);
    const DerivedTensor& tensor = derivation_.tensors[delivery.index];
    const std::size_t width = element_bits(tensor.dtype) / 8;
    std::vector<std::int64_t> strides(tensor.shape.size());
    for (std::uint64_t axis = strides.size(), step = width; axis-- > 0;
         step *= delivery.box->shape[axis]) {
      strides[axis] = static_cast<std::int64_t>(step);
    }
    const std::span order(tensor.axis_order);
    const Box box{permuted(delivery.box->start, order), permuted(delivery.box->shape, order)};
    const aio::BufferPool::Loan turned(context_.buffer_pool(), bytes.size());
    const std::span out = turned.buffer.bytes().first(bytes.size());
    Data::strided(bytes.data(), width, box.shape, permuted(strides, order)).read(0, out);
    format::Overlap::between(box, format::whole_box(permuted(tensor.shape, order)), tensor.dtype)
        .value()
        .for_each(0, out.size(), [&](std::uint64_t from, std::uint64_t to, std::uint64_t size) {
          delivery.target->write(delivery.target_offset + to, out.subspan(from, size));
        });
  }

  aio::Context& context_;
  Derivation derivation_;
  Manifest manifest_;
  std::vector<DerivedTensor> file_bytes_; // the stretch of each file, as a tensor
};

} // namespace

std::unique_ptr<TensorSet> derived_set(aio::Context& context, Derivation derivation) {
  return std::make_unique<DerivedSet>(context, std::move(derivation));
}

} // namespace dscheckpoint::checkpoint
