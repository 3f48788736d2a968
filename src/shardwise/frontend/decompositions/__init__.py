"""Functions of torch that a trace replaces with others, which have rules or can be traced at all."""
