/* What the parts of the simulated machine share with each other, and with nobody else. */
#pragma once
#include "machine.h"
#include <pthread.h>

/* The library is loaded ahead of all others, so these plain names must not be exported. */
#pragma GCC visibility push(hidden)

enum {
    MAX_DEVICES = 16,
    MAX_CAPTURED_STREAMS = 32, /* This many streams can take part in one capture. */
};

/* NVIDIA's handles are pointers to these structures, which its headers leave undefined. */
typedef struct CUctx_st Context;
typedef struct CUstream_st Stream;
typedef struct CUevent_st Event;
typedef struct CUgraph_st Graph;

/* The point in a stream that is reached once `count` of its operations have run. */
typedef struct {
    Stream *stream;
    long count;
} Position;

/* A point in a capture: how many nodes of each of its streams are known to come earlier. */
typedef struct {
    long nodes[MAX_CAPTURED_STREAMS];
} Progress;

typedef enum {
    OP_MARKER,
    OP_KERNEL,
    OP_WAIT,
    OP_COPY,
    OP_FILL,
    OP_CALL,
    OP_EXTERNAL_RECORD, /* This is only in graphs, and records its event at each launch. */
    OP_EXTERNAL_WAIT,   /* This is only in graphs, and waits for its event at each launch. */
} OperationKind;

/* One piece of work in a stream, or one node of a graph. Markers and kernels do nothing. */
typedef struct Operation {
    struct Operation *next;
    OperationKind kind;
    union {
        Position wait;
        Event *event;
        struct {
            char *target;
            const char *source;
            size_t size;
            bool owns_source; /* The source is a snapshot, which is freed after the copy. */
        } copy;
        struct {
            char *target;
            unsigned value;
            size_t width; /* Each element has this many bytes. */
            size_t count;
        } fill;
        struct {
            CUhostFn function;
            void *argument;
        } call;
    };
} Operation;

typedef struct {
    Operation *first;
    Operation *last;
    long added; /* This counts every operation, including those that have left the queue. */
} Queue;

struct CUstream_st {
    Stream *next; /* Streams stay in their context's list for ever. */
    Context *context;
    unsigned flags;
    bool destroyed;
    Queue queue;
    long done;         /* This many operations have run. */
    long due;          /* This many must run even if nobody waits, to reach a host function. */
    Graph *capture;    /* This is NULL unless the stream is being captured. */
    int member;        /* The stream has this index in its capture. The origin has 0. */
    Progress progress; /* The stream's next captured node will come after these. */
};

struct CUctx_st {
    Context *next; /* This links the active contexts. */
    int device;
    bool active;     /* A primary context exists from the start, but is inactive until used. */
    bool destroyed;  /* The structure outlives the context, so that a later use is noticed. */
    Stream legacy;   /* This is the legacy default stream. */
    Stream *streams; /* This lists all the other streams. */
};

struct CUevent_st {
    Context *context;
    Position position; /* Its stream is NULL until the event is first recorded. */
    Graph *capture;    /* This is NULL unless the event was last recorded in a capture. */
    Progress progress; /* The event marks this point of that capture. */
    bool in_graph;     /* A node refers to the event, so it is never freed. */
};

/* A graph is its nodes in the order of capture. It also serves as its own executable. */
struct CUgraph_st {
    Queue nodes;
    Stream *members[MAX_CAPTURED_STREAMS];
    int member_count;
    CUstreamCaptureMode mode;
    pthread_t thread; /* This thread began the capture. */
    unsigned long long id;
    bool invalidated;
    bool ended;
};

/* ---- devices.c ---- */

/* Holds the machine's one lock, which is recursive, until the end of the enclosing block. */
#define LOCKED __attribute__((cleanup(unlock_machine), unused)) int held_ = lock_machine()
int lock_machine(void);
void unlock_machine(int *held);
_Noreturn void undefined_behaviour(const char *what);

/* ---- contexts.c ---- */

extern Context *active_contexts;
void init_contexts(void);

/* ---- peers.c ---- */

void count_if_staged(const void *target, const void *source);

/* ---- streams.c ---- */

Stream *resolve(CUstream handle);
bool is_legacy(const Stream *stream);
bool is_blocking(const Stream *stream);
Position end_of(Stream *stream);
void append(Queue *queue, Operation operation);
int enqueue(Stream *stream, Operation operation);
void run_until(Position position);
int finish(Stream *stream);
void drain(Context *context);
void count_host_sync(void);

/* ---- capture.c ---- */

int invalidate(Graph *graph, int status);
int check_stream_usable(Stream *stream);
int check_unsafe_call(void);
int join_capture(Stream *stream, Graph *graph, const Progress *after);

/* ---- memory.c ---- */

void init_memory(void);
char *bytes_at(const void *pointer);
void free_memory_of(Context *context);

#pragma GCC visibility pop
