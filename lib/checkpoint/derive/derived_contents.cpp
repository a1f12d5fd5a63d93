// contents_of(): a save asks for one block at a time, and a TensorSet is fast only in long passes.
#include "checkpoint/derive/derived_set.hpp"
#include "checkpoint/read/prefetcher.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// The tensors and files of a set, one after another. It reads them ahead in that order, and serves
// any other read directly.
class ReadAheadSource final : public Source {
public:
  ReadAheadSource(aio::Context& context, std::unique_ptr<TensorSet> set)
      : context_(context), set_(std::move(set)) {}

  [[nodiscard]] const TensorSet& set() const { return *set_; }

  // Returns the item's offset. `index` is as in TensorRange.
  std::uint64_t append(std::size_t index, std::uint64_t size_bytes) {
    constexpr std::uint64_t part_bytes = batch_bytes / 6;
    const std::uint64_t start = starts_.back();
    for (std::uint64_t done = 0; done < size_bytes; done += part_bytes) {
      parts_.emplace_back(index, done);
      starts_.push_back(start + std::min(size_bytes, done + part_bytes));
    }
    return start;
  }

  void start() { // after the last append()
    std::vector<std::uint64_t> sizes;
    for (std::size_t i = 0; i < parts_.size(); ++i) sizes.push_back(starts_[i + 1] - starts_[i]);
    prefetcher_.emplace(context_, std::move(sizes), batch_bytes);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::optional<Prefetcher::Batch> batch = batch_with(offset);
      if (!batch) return set_->read(ranges_of(offset, out));
      const std::size_t size = std::min<std::uint64_t>(out.size(), starts_[batch->end] - offset);
      std::copy_n(bytes_of_batch(*batch) + (offset - starts_[batch->first]), size, out.data());
      offset += size;
      out = out.subspan(size);
    }
  }

  void check_unchanged() const override {
    const std::lock_guard lock(mutex_);
    prefetcher_.reset(); // a CRC cannot be judged while more is being added to it
    set_->confirm();
  }

private:
  static constexpr std::uint64_t batch_bytes = std::uint64_t{24} << 20;

  static std::byte* bytes_of_batch(const Prefetcher::Batch& batch) {
    return static_cast<aio::BufferPool::Loan*>(batch.memory.get())->buffer.data();
  }

  [[nodiscard]] std::vector<TensorRange> ranges_of(std::uint64_t offset,
                                                   std::span<std::byte> out) const {
    std::vector<TensorRange> ranges;
    auto part =
        static_cast<std::size_t>(std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1);
    for (; !out.empty(); ++part) {
      const std::size_t size = std::min<std::uint64_t>(out.size(), starts_[part + 1] - offset);
      ranges.push_back(
          {parts_[part].first, parts_[part].second + (offset - starts_[part]), {out.data(), size}});
      offset += size;
      out = out.subspan(size);
    }
    return ranges;
  }

  std::optional<Prefetcher::Batch> batch_with(std::uint64_t offset) const {
    const auto prepare = [this](Prefetcher::Batch& batch) {
      const std::uint64_t size = starts_[batch.end] - starts_[batch.first];
      batch.memory = std::make_shared<aio::BufferPool::Loan>(context_.buffer_pool(),
                                                             std::min(starts_.back(), batch_bytes));
      batch.read = [this, ranges = ranges_of(starts_[batch.first], {bytes_of_batch(batch), size})] {
        set_->read(ranges);
      };
    };
    const std::lock_guard lock(mutex_);
    while (true) {
      for (const Prefetcher::Batch& batch : kept_) {
        if (starts_[batch.first] <= offset && offset < starts_[batch.end]) return batch;
      }
      const std::uint64_t reached = kept_.empty() ? 0 : starts_[kept_.back().end];
      if (!prefetcher_ || offset < reached || offset - reached > batch_bytes) return std::nullopt;
      if (kept_.size() == 2) kept_.pop_front(); // a slow worker may still want the one before
      kept_.push_back(prefetcher_->next(prepare).value());
      prefetcher_->start_more(prepare);
    }
  }

  aio::Context& context_;
  std::unique_ptr<TensorSet> set_;
  std::vector<std::pair<std::size_t, std::uint64_t>> parts_; // an item, and an offset in it
  std::vector<std::uint64_t> starts_{0};                     // of each part, and then the end
  mutable std::mutex mutex_;                                 // for the rest
  mutable std::deque<Prefetcher::Batch> kept_;
  mutable std::optional<Prefetcher> prefetcher_;
};

} // namespace

Contents contents_of(aio::Context& context, Derivation derivation) {
  Contents contents{.files = {derivation.files.begin(), derivation.files.end()},
                    .directories = derivation.directories,
                    .metadata = derivation.metadata,
                    .state = derivation.state};
  const auto source =
      std::make_shared<ReadAheadSource>(context, derived_set(context, std::move(derivation)));
  const Manifest& manifest = source->set().manifest();
  const std::size_t tensor_count = manifest.tensors.size();
  std::vector<std::optional<Data>> data(tensor_count + manifest.files.size());
  const auto place = [&](std::size_t index) {
    const std::uint64_t size = index < tensor_count
                                   ? source->set().size_bytes(index)
                                   : own_bytes(manifest, manifest.files[index - tensor_count]);
    if (!data[index]) data[index] = Data(source, source->append(index, size), size);
    return *data[index];
  };
  for (std::size_t index = 0; index < manifest.files.size(); ++index) {
    if (!manifest.files[index].sealed) continue;
    place(tensor_count + index);
    std::ranges::for_each(manifest.files[index].tensors, place);
  }
  for (std::size_t index = 0; index < tensor_count; ++index) {
    const TensorInfo& tensor = manifest.tensors[index];
    if (tensor.alias_of) {
      contents.aliases.push_back({tensor.name, manifest.tensors[*tensor.alias_of].name});
    } else {
      contents.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, place(index)});
    }
  }
  for (std::size_t index = 0; index < manifest.files.size(); ++index) {
    contents.files[index].data = place(tensor_count + index);
  }
  source->start();
  return contents;
}

} // namespace dscheckpoint::checkpoint
