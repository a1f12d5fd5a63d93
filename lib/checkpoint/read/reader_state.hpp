// What lies behind a Reader and a TensorStream.
#pragma once

#include "checkpoint/read/prefetcher.hpp"
#include "checkpoint/read/tensor_set.hpp"

#include <unordered_map>

namespace dscheckpoint {

// Prefetches tensors into buffers of its own.
struct TensorStream::State {
  struct Choice {
    const TensorInfo* tensor;
    std::optional<Box> slice = std::nullopt;

    [[nodiscard]] const Shape& shape() const { return slice ? slice->shape : tensor->shape; }
    [[nodiscard]] std::uint64_t size_bytes() const { return byte_size(tensor->dtype, shape()); }
  };

  State(aio::Context& context, const checkpoint::TensorSet& set, std::vector<Choice> choices);

  [[nodiscard]] const Choice* peek() const;
  std::optional<StreamedTensor> next();

private:
  void prepare(checkpoint::Prefetcher::Batch& batch) const;

  aio::Context& context_;
  const checkpoint::TensorSet& set_;
  std::vector<Choice> choices_;
  std::size_t position_ = 0;
  checkpoint::Prefetcher::Batch batch_; // the one that is being handed out
  checkpoint::Prefetcher prefetcher_;   // last, since its threads use the rest
};

namespace checkpoint {

// Notices that a Reader is asked for tensors in order, and then serves them from a stream.
class ReadAhead {
public:
  // `on_start` is called before each stream starts.
  ReadAhead(aio::Context& context, const TensorSet& set, std::function<void()> on_start)
      : context_(context), set_(set), on_start_(std::move(on_start)) {}

  // If `wanted` is one whole tensor that has been read ahead, fills its target and returns true.
  // Otherwise it returns false, and the caller reads as usual. A failed read ahead also gives
  // false, and ends the reading ahead for good. While one thread is inside, the others get false.
  bool serve(std::span<const Wanted> wanted);
  void stop();

private:
  // An order in which tensors may be asked for.
  struct Order {
    std::vector<std::size_t> tensors;   // their indexes in the manifest
    std::vector<std::size_t> positions; // the inverse
    unsigned streak = 0;                // how many calls in a row have followed it
  };

  bool serve_from_stream(const Target& target);
  void follow(std::size_t tensor); // starts a stream if the calls have come in an order
  [[nodiscard]] bool is_small(std::size_t tensor) const;

  aio::Context& context_;
  const TensorSet& set_;
  std::function<void()> on_start_;
  std::mutex mutex_; // for the rest
  std::optional<std::size_t> last_tensor_;
  std::vector<Order> orders_; // the manifest's and that of the names; built at the second call
  bool has_failed_ = false;
  std::unique_ptr<TensorStream::State> stream_;
};

} // namespace checkpoint

struct Reader::State {
  State(const IoOptions& options, const checkpoint::SetOpener& open);

  [[nodiscard]] const TensorInfo& tensor(std::string_view name) const;
  // Validates the requests. The result refers to them.
  [[nodiscard]] std::vector<checkpoint::Wanted>
  wanted_by(std::span<const TensorRead> tensor_reads, std::span<const FileRead> file_reads) const;
  void read(std::span<const TensorRead> tensor_reads, std::span<const FileRead> file_reads,
            checkpoint::Targets targets);
  // Call it before starting a background thread. It records this process, so that a forked child
  // knows that it must not use this state.
  void note_background_use() { background_process_ = aio::process_id(); }
  // Returns this state, or a new one in a forked child: a background thread may have held any of
  // this one's locks at the fork.
  State& for_this_process();
  [[nodiscard]] bool is_inherited() const;

  aio::Context context;
  std::unique_ptr<checkpoint::TensorSet> set;
  std::unordered_map<std::string_view, const TensorInfo*> tensors;
  std::unordered_map<std::string_view, const FileInfo*> files;
  checkpoint::ReadAhead read_ahead;
  std::mutex listing_mutex;                // guards the next
  std::optional<Manifest> with_all_pieces; // made by the first Reader::manifest() that needs it

private:
  std::atomic<std::uint64_t> background_process_{0};
  std::mutex fork_mutex_; // only a child takes it
  std::unique_ptr<State> in_child_;
};

} // namespace dscheckpoint
