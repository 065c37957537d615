// The host's half of a decode step: a thread that answers the graph at every MoE layer.
// It needs no GIL and makes no CUDA call.
#pragma once
#include <atomic>
#include <exception>
#include <thread>

#include "experts/compute.h"
#include "experts/early_uploads.h"
#include "experts/split.h"
#include "mailbox.h"

namespace moe {

struct StallError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

class ExpertService {
public:
    ExpertService(Cpu& cpu, ExpertStore& store, ExpertCompute& compute, Mailbox* mailbox, int used,
                  double upload_share, double timeout_seconds);
    ~ExpertService();

    // From `begin` to `finish` the store, the CPU's ops and the fields below belong to the thread.
    // Gives whether the caller should meanwhile be the copier of early uploads.
    bool begin(int rows, int layers, bool may_upload_early);
    std::optional<Copy> await_copy();  // as in EarlyUploads
    // Throws ReadError if the step's results are wrong, and StallError if the GPU stopped
    // answering.
    void finish();

    Split split;
    EarlyUploads early;
    u64 uploads = 0, bus_bytes = 0;
    double bus_seconds = 0;

private:
    enum State { IDLE, SERVING, STOPPING };
    void work();
    void await_request();
    void serve_layer();
    void guess_after(int layer, const std::vector<int>& chosen);
    void write_plan(std::vector<Choice>& on_cpu);
    void compute(const std::vector<Choice>& on_cpu, int hidden,
                 const std::function<void()>& while_reading);

    Cpu& cpu_;
    ExpertStore& store_;
    ExpertCompute& compute_;
    Mailbox& box_;
    const int used_;
    const double timeout_seconds_;
    Choices choices_;
    int rows_ = 0, layers_ = 0;
    bool uploads_early_ = false;  // in this step
    u32 ticket_ = 0;
    u64 uploading_bytes_ = 0;  // in the previous layer
    std::exception_ptr failure_;
    std::atomic<int> state_{IDLE};
    std::thread thread_;
};

}  // namespace moe
