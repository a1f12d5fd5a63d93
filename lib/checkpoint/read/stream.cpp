// TensorStream, and a Reader's reading ahead.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/pattern_set.hpp"
#include "checkpoint/read/reader_state.hpp"
#include "device/copies.hpp"

#include <algorithm>
#include <numeric>

namespace dscheckpoint {
namespace {

using checkpoint::Prefetcher;
using StreamChoice = TensorStream::State::Choice;

// The memory of one batch.
struct Staging {
  Staging(aio::BufferPool* pool, std::size_t size_bytes) : loan(pool, size_bytes) {}

  aio::BufferPool::Loan loan;
  std::vector<std::span<std::byte>> tensors;
};

std::vector<std::uint64_t> sizes_of(const std::vector<StreamChoice>& choices) {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(choices.size());
  for (const StreamChoice& choice : choices) sizes.push_back(choice.size_bytes());
  return sizes;
}

} // namespace

TensorStream::State::State(aio::Context& context, const checkpoint::TensorSet& set,
                           std::vector<Choice> choices)
    : context_(context), set_(set), choices_(std::move(choices)),
      prefetcher_(context, sizes_of(choices_)) {}

void TensorStream::State::prepare(Prefetcher::Batch& batch) const {
  constexpr std::uint64_t alignment = 64;
  const auto choices = std::span(choices_).subspan(batch.first, batch.end - batch.first);
  std::uint64_t size_bytes = 0;
  for (const Choice& choice : choices) size_bytes += round_up(choice.size_bytes(), alignment);
  // Buffers of one size can be used again. Their pages are mapped only as they are needed.
  const bool is_usual = size_bytes <= Prefetcher::batch_bytes + (1 << 20);
  const auto staging =
      std::make_shared<Staging>(is_usual ? context_.buffer_pool() : nullptr,
                                is_usual ? Prefetcher::batch_bytes + (1 << 20) : size_bytes);
  for (std::span rest = staging->loan.buffer.bytes(); const Choice& choice : choices) {
    staging->tensors.push_back(rest.first(choice.size_bytes()));
    rest = rest.subspan(round_up(choice.size_bytes(), alignment));
  }
  batch.memory = staging;
  batch.read = [this, choices, &places = staging->tensors] {
    std::deque<Target> targets;
    std::vector<checkpoint::Wanted> wanted;
    for (std::size_t i = 0; i < choices.size(); ++i) {
      const Target& target = targets.emplace_back(places[i].data(), places[i].size());
      wanted.push_back({nullptr, choices[i].tensor, &target, 0, choices[i].slice});
    }
    set_.load_confirmed(wanted, checkpoint::Targets::fresh);
  };
}

const StreamChoice* TensorStream::State::peek() const {
  return position_ < choices_.size() ? &choices_[position_] : nullptr;
}

std::optional<StreamedTensor> TensorStream::State::next() {
  const Prefetcher::Prepare make_room = std::bind_front(&State::prepare, this);
  if (position_ >= batch_.end) {
    batch_ = {position_, position_};
    std::optional<Prefetcher::Batch> batch = prefetcher_.next(make_room);
    if (!batch) return std::nullopt;
    batch_ = std::move(*batch);
    prefetcher_.start_more(make_room);
  }
  const Choice& choice = choices_[position_];
  const auto& places = static_cast<const Staging*>(batch_.memory.get())->tensors;
  return StreamedTensor{choice.tensor, choice.shape(), places[position_++ - batch_.first]};
}

TensorStream::TensorStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
TensorStream::TensorStream(TensorStream&&) noexcept = default;
TensorStream& TensorStream::operator=(TensorStream&&) noexcept = default;
TensorStream::~TensorStream() = default;

std::optional<StreamedTensor> TensorStream::next() { return state_->next(); }

TensorStream Reader::stream(const StreamOptions& options) const {
  State& own = state();
  checkpoint::PatternSet patterns(options.only);
  std::map<std::string, Box> slices = options.slices;
  std::vector<StreamChoice> choices;
  for (const TensorInfo& tensor : own.set->tensors()) {
    if (!patterns.empty() && !patterns.match(tensor.name)) continue;
    StreamChoice& choice = choices.emplace_back(StreamChoice{&tensor});
    const auto slice = slices.extract(tensor.name);
    if (!slice) continue;
    about_tensor(tensor.name, [&] { format::check_box(slice.mapped(), tensor.shape); });
    choice.slice = slice.mapped();
  }
  if (const auto unused = patterns.first_unmatched()) {
    refuse("the pattern {} matches no tensor", quote(*unused));
  }
  if (!slices.empty())
    refuse("there is a slice of {}, which is not streamed", quote(slices.begin()->first));
  own.note_background_use();
  return TensorStream(
      std::make_unique<TensorStream::State>(own.context, *own.set, std::move(choices)));
}

namespace checkpoint {

// A larger tensor keeps the storage busy by itself, and is better read straight into its target.
bool ReadAhead::is_small(std::size_t tensor) const {
  return set_.size_bytes(tensor) <= Prefetcher::batch_bytes / 2;
}

bool ReadAhead::serve(std::span<const Wanted> wanted) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || wanted.empty()) return false;
  if (wanted.size() > 1 || wanted[0].tensor == nullptr || wanted[0].slice) {
    stream_.reset();
    last_tensor_.reset();
    return false;
  }
  const auto tensor = static_cast<std::size_t>(wanted[0].tensor - set_.tensors().data());
  if (!is_small(tensor)) {
    last_tensor_ = tensor;
    return false;
  }
  if (stream_ && (stream_->peek() == nullptr || stream_->peek()->tensor != wanted[0].tensor)) {
    stream_.reset();
  }
  follow(tensor);
  return stream_ && serve_from_stream(*wanted[0].target);
}

bool ReadAhead::serve_from_stream(const Target& target) {
  std::span<const std::byte> bytes;
  try {
    bytes = stream_->next().value().bytes;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    stream_.reset();
    has_failed_ = true;
    return false;
  }
  device::Copies copies;
  copies.write(target, 0, bytes);
  copies.wait();
  return true;
}

void ReadAhead::follow(std::size_t tensor) {
  constexpr unsigned least_streak = 3;
  const std::optional<std::size_t> last = std::exchange(last_tensor_, tensor);
  if (stream_ || has_failed_ || !last) return;
  if (orders_.empty()) {
    std::vector<std::size_t> all(set_.tensors().size());
    std::iota(all.begin(), all.end(), 0);
    orders_.assign(2, {all, all});
    Order& by_name = orders_.back();
    std::ranges::sort(by_name.tensors, {}, [&](std::size_t index) {
      return std::string_view(set_.tensors()[index].name);
    });
    for (const std::size_t position : all) by_name.positions[by_name.tensors[position]] = position;
  }
  for (Order& order : orders_) {
    const std::size_t position = order.positions[tensor];
    order.streak = position == order.positions[*last] + 1 ? order.streak + 1 : 0;
    if (order.streak < least_streak || stream_) continue;
    order.streak = 0;
    // A stream that ends is soon started again, and a bounded one is cheap to start in vain.
    constexpr std::size_t most_tensors = 1 << 14;
    std::vector<StreamChoice> choices;
    for (const std::size_t index : std::span(order.tensors).subspan(position)) {
      if (is_small(index)) choices.push_back({&set_.tensors()[index]});
      if (choices.size() == most_tensors) break;
    }
    on_start_();
    stream_ = std::make_unique<TensorStream::State>(context_, set_, std::move(choices));
  }
}

void ReadAhead::stop() {
  const std::lock_guard lock(mutex_);
  stream_.reset();
}

} // namespace checkpoint
} // namespace dscheckpoint
